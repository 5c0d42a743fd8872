#include "common/platform/device_access.h"

#include <errno.h>
#include <grp.h>
#include <pwd.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/platform/sysfs.h"

enum { GROUP_MAY_USE = S_IRGRP | S_IWGRP, ENTRY_CAPACITY = 16384 };

#define ADVISE(advice, ...) snprintf((advice)->remedy, sizeof(advice)->remedy, __VA_ARGS__)

bool in_container(const char *sysroot) {
    const sysfs_path root = sysfs_join("%s/.", sysroot);
    return sysfs_has(root.text, ".dockerenv") || sysfs_has(root.text, "run/.containerenv") ||
           sysfs_has(root.text, ".singularity.d") || sysfs_has(root.text, "run/systemd/container");
}

int device_access_error(const char *sysroot, const char *file) {
    return eaccess(sysfs_join("%s%s", sysroot, file).text, R_OK | W_OK) == 0 ? 0 : errno;
}

/* True after usermod, until the next login. */
static bool awaits_login(const struct group *owners) {
    char storage[ENTRY_CAPACITY];
    struct passwd entry, *user = NULL;
    getpwuid_r(geteuid(), &entry, storage, sizeof storage, &user);
    for (char *const *member = owners->gr_mem; user && *member; member++)
        if (strcmp(*member, user->pw_name) == 0)
            return !group_member(owners->gr_gid);
    return false;
}

static void advise_group(const char *sysroot, const char *file, access_advice *advice) {
    struct stat facts = {0};
    stat(sysfs_join("%s%s", sysroot, file).text, &facts);
    char storage[ENTRY_CAPACITY];
    struct group entry, *owners = NULL;
    getgrgid_r(facts.st_gid, &entry, storage, sizeof storage, &owners);
    if (in_container(sysroot))
        ADVISE(advice,
               "start the container with: --group-add %u; for rootless Podman: --group-add "
               "keep-groups",
               (unsigned)facts.st_gid);
    else if (!owners || facts.st_gid == 0 || (facts.st_mode & GROUP_MAY_USE) != GROUP_MAY_USE)
        ADVISE(advice,
               "no group may use it, so run this and log in again: sudo chgrp render %.100s && "
               "sudo chmod g+rw %.100s && sudo usermod -aG render \"$USER\"",
               file, file);
    else if (awaits_login(owners))
        ADVISE(advice, "you joined its group after this login; log in again, or run: newgrp %s",
               owners->gr_name);
    else
        ADVISE(advice, "run this and log in again: sudo usermod -aG %s \"$USER\"", owners->gr_name);
}

/* Not every container leaves a mark, and outside one the kernel makes the files itself. */
access_advice advise_container(const char *sysroot, const char *reason, const char *flags) {
    access_advice advice = {.reason = reason};
    ADVISE(&advice, "%s with: %s",
           in_container(sysroot) ? "start the container" : "if this is a container, start it",
           flags);
    return advice;
}

access_advice device_access_advise(const char *sysroot, const char *file,
                                   const char *container_flags) {
    const int error = device_access_error(sysroot, file);
    if (error == EACCES) {
        access_advice advice = {.reason = "is closed to this user"};
        advise_group(sysroot, file, &advice);
        return advice;
    }
    return advise_container(sysroot,
                            error == ENOENT  ? "does not exist"
                            : error == EPERM ? "is barred by the device cgroup"
                                             : "cannot be opened",
                            container_flags);
}
