/* How much memory the process may still use: the least that the host and each enclosing cgroup allow. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "device/cpu/internal.h"

typedef struct CgroupVersion {
    const char *marker; /* what precedes the path in /proc/self/cgroup */
    const char *mount;
    const char *limit;
    const char *usage;
    const char *reclaimable[2]; /* keys of memory.stat: the page cache, which usage includes */
} CgroupVersion;

static const CgroupVersion cgroup_versions[] = {
    {"\n0::", "/sys/fs/cgroup", "memory.max", "memory.current", {"\ninactive_file ", "\nactive_file "}},
    {":memory:",
     "/sys/fs/cgroup/memory",
     "memory.limit_in_bytes",
     "memory.usage_in_bytes",
     {"\ntotal_inactive_file ", "\ntotal_active_file "}},
};

/* The rest of the line after `key`, or NULL. The first line also counts as following a newline. */
static char *read_after(const char *folder, const char *name, const char *key) {
    AUTO_FREE char *path = string_format("%s/%s", folder, name);
    AUTO_BUFFER text = {0};
    Error ignored;
    buffer_append_byte(&text, '\n');
    const char *found = file_read(path, 1 << 20, &text, &ignored) ? strstr(text.data, key) : NULL;
    if (!found)
        return NULL;
    found += strlen(key);
    return string_format("%.*s", (int)strcspn(found, "\n"), found);
}

static size_t read_number(const char *folder, const char *name, const char *key, size_t otherwise) {
    AUTO_FREE char *text = read_after(folder, name, key);
    char *end = NULL;
    size_t number = text ? strtoull(text, &end, 10) : 0;
    return end != text ? number : otherwise;
}

static void apply_limit(DeviceMemory *memory, const char *folder, const CgroupVersion *version) {
    size_t limit = read_number(folder, version->limit, "\n", SIZE_MAX);
    size_t used = read_number(folder, version->usage, "\n", 0);
    for (size_t i = 0; i < COUNT_OF(version->reclaimable); i++) {
        size_t cached = read_number(folder, "memory.stat", version->reclaimable[i], 0);
        used -= MIN(used, cached);
    }
    memory->total = MIN(memory->total, limit);
    memory->free = MIN(memory->free, limit - MIN(limit, used));
}

static void apply_cgroups(DeviceMemory *memory, const char *root, const CgroupVersion *version) {
    AUTO_FREE char *group = read_after(root, "proc/self/cgroup", version->marker);
    while (group) {
        AUTO_FREE char *folder = string_format("%s%s%s", root, version->mount, group);
        apply_limit(memory, folder, version);
        char *slash = strrchr(group, '/');
        if (!slash)
            break;
        *slash = '\0';
    }
}

DeviceMemory cpu_host_memory(const char *root) {
    size_t physical = (size_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    DeviceMemory memory = {
        .free = read_number(root, "proc/meminfo", "\nMemAvailable:", physical / 1024) * 1024,
        .total = read_number(root, "proc/meminfo", "\nMemTotal:", physical / 1024) * 1024,
    };
    for (size_t i = 0; i < COUNT_OF(cgroup_versions); i++)
        apply_cgroups(&memory, root, &cgroup_versions[i]);
    return memory;
}

DeviceMemory device_host_memory(void) {
    return cpu_host_memory("");
}
