/* The thread count and memory that the CPU plugin reads from a replayed machine. */
#include <ftw.h>
#include <limits.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "tests/backends/cpu_fixture.h"

enum { MAX_FILES = 4, OPEN_FOLDERS = 8 };

#define GROUPS "proc/self/cgroup"
#define MOUNT "sys/fs/cgroup/"

typedef struct {
    const char *path, *text;
} file;

static void write_file(const char *root, file content) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", root, content.path);
    for (char *slash = strchr(path + strlen(root) + 1, '/'); slash;
         slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, S_IRWXU);
        *slash = '/';
    }
    FILE *stream = fopen(path, "w");
    assert_non_null(stream);
    fputs(content.text, stream);
    assert_int_equal(fclose(stream), 0);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk) {
    (void)status;
    (void)type;
    (void)walk;
    return remove(path);
}

static kbit_device_info replay(const file files[MAX_FILES]) {
    char root[] = "/tmp/kbit-sysroot-XXXXXX";
    assert_non_null(mkdtemp(root));
    for (int i = 0; i < MAX_FILES && files[i].path; i++)
        write_file(root, files[i]);
    kbit_device *device = open_cpu(NULL, root);
    kbit_device_info info = info_of(device);
    static char name[PATH_MAX];
    snprintf(name, sizeof name, "%s", info.name);
    info.name = name;
    close_cpu(device);
    assert_int_equal(nftw(root, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS), 0);
    return info;
}

static void threads_obey_the_cpu_quota(void **state) {
    (void)state;
    static const struct {
        int cpus;
        file files[MAX_FILES];
    } cases[] = {
        {INT_MAX, {{NULL, NULL}}},
        {1, {{MOUNT "cpu.max", "100000 100000\n"}}},
        {INT_MAX, {{GROUPS, "0::/\n"}, {MOUNT "cpu.max", "max 100000\n"}}},
        {1, {{GROUPS, "0::/\n"}, {MOUNT "cpu.max", "20000 100000\n"}}},
        {2, {{GROUPS, "0::/\n"}, {MOUNT "cpu.max", "150000 100000\n"}}},
        {1, {{GROUPS, "0::/a/b\n"}, {MOUNT "a/b/cpu.max", "50000 50000\n"}}},
        {1,
         {{GROUPS, "0::/a/b\n"},
          {MOUNT "a/b/cpu.max", "800000 100000\n"},
          {MOUNT "a/cpu.max", "100000 100000\n"}}},
        {INT_MAX, {{GROUPS, "0::/a\n"}, {MOUNT "other/cpu.max", "100000 100000\n"}}},
        {1,
         {{GROUPS, "5:cpuset:/\n4:cpu,cpuacct:/docker/1\n"},
          {MOUNT "cpu/cpu.cfs_quota_us", "100000\n"},
          {MOUNT "cpu/cpu.cfs_period_us", "100000\n"}}},
        {INT_MAX,
         {{GROUPS, "4:cpu,cpuacct:/\n"},
          {MOUNT "cpu/cpu.cfs_quota_us", "-1\n"},
          {MOUNT "cpu/cpu.cfs_period_us", "100000\n"}}},
        {INT_MAX, {{GROUPS, "nonsense\n0::/\n"}, {MOUNT "cpu.max", "100000 0\n"}}},
    };
    const int processors = omp_get_num_procs();
    omp_set_num_threads(processors + 1);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        assert_int_equal(replay(cases[i].files).compute_units,
                         cases[i].cpus < processors ? cases[i].cpus : processors);
}

static void threads_follow_openmp(void **state) {
    (void)state;
    omp_set_num_threads(1);
    assert_int_equal(replay((file[MAX_FILES]){{NULL, NULL}}).compute_units, 1);
}

static void memory_obeys_the_cgroup_limit(void **state) {
    (void)state;
    file files[MAX_FILES] = {{"proc/meminfo", "MemTotal:  8192 kB\n"},
                             {GROUPS, "0::/a\n"},
                             {MOUNT "a/memory.max", "max\n"}};
    assert_int_equal(replay(files).memory_total, 8 << 20);
    files[2].text = "1048576\n";
    assert_int_equal(replay(files).memory_total, 1 << 20);
}

static void the_processor_is_named(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"processor\t: 0\nmodel name\t: Some x86\n", "Some x86"},
        {"CPU implementer\t: 0x41\nCPU variant\t: 0x3\nCPU part\t: 0xd0c\n", "Arm Neoverse N1"},
        {"CPU implementer\t: 0x61\nCPU part\t: 0xd0c\n", "Arm core 0xd0c of implementer 0x61"},
        {"processor\t: 0\n", "CPU"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        assert_string_equal(replay((file[MAX_FILES]){{"proc/cpuinfo", cases[i][0]}}).name,
                            cases[i][1]);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(threads_obey_the_cpu_quota),
        cmocka_unit_test(threads_follow_openmp),
        cmocka_unit_test(memory_obeys_the_cgroup_limit),
        cmocka_unit_test(the_processor_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
