/* Commands for remedies, as the system's own shell takes them. */
#ifndef KBIT_COMMON_SHELL_H
#define KBIT_COMMON_SHELL_H

#ifdef _WIN32
#define SHELL_UNSET(name) "set " name "="
#define SHELL_RUN_WITH(setting, command) "cmd /c \"set " setting "&& " command "\""
#else
#define SHELL_UNSET(name) "unset " name
#define SHELL_RUN_WITH(setting, command) setting " " command
#endif

#endif
