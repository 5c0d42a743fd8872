/* The subcommands, in the order of `kbit --help`. NAME is run by command_NAME, in NAME.c, which
 * gets its own name as argv[0] and returns the exit status. */
#ifndef KBIT_CLI_COMMANDS_H
#define KBIT_CLI_COMMANDS_H

// clang-format off
#define CLI_COMMANDS(X) \
    X(quantize, "store a model's linear layers in 4 or 8 bits") \
    X(dequantize, "write a dense model, and merge a LoRA adapter into it") \
    X(inspect, "list a model's tensors, formats, bits per weight and error") \
    X(check, "run every op of a backend against the reference") \
    X(bench, "time the main ops, or every quantized layer of a model") \
    X(tune, "time the routes of large products, and store the crossovers") \
    X(doctor, "report what was found, what failed, why, and the remedy") \
    X(devices, "list devices with their memory, load, temperature and power") \
    /* end of the list */
// clang-format on

#define CLI_DECLARE_COMMAND(name, summary) int command_##name(int argc, char **argv);
CLI_COMMANDS(CLI_DECLARE_COMMAND)
#undef CLI_DECLARE_COMMAND

#endif
