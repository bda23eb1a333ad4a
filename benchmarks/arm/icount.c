// A QEMU plugin that counts the guest's instructions, over all its threads.
//
// Whenever the guest calls close(MARK), the total so far is appended to the file ICOUNT_FILE.
// Debian ships no header for plugins, so the few entry points are declared here.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

int qemu_plugin_version = PLUGIN_API;

typedef uint64_t u64;
void qemu_plugin_register_vcpu_tb_trans_cb(u64, void (*)(u64, void *));
void qemu_plugin_register_vcpu_tb_exec_cb(void *, void (*)(unsigned, void *), int, void *);
void qemu_plugin_register_vcpu_syscall_cb(u64, void (*)(u64, unsigned, int64_t, u64, u64, u64, u64,
                                                        u64, u64, u64, u64));
size_t qemu_plugin_tb_n_insns(const void *);

enum { THREADS = 256, CLOSE = 57, MARK = -4242 };
static struct {
    _Alignas(64) u64 executed;
} counts[THREADS];

static void on_execution(unsigned thread, void *length) {
    counts[thread % THREADS].executed += (uintptr_t)length;
}

static void on_translation(u64 id, void *block) {
    qemu_plugin_register_vcpu_tb_exec_cb(block, on_execution, 0,
                                         (void *)qemu_plugin_tb_n_insns(block));
}

static void on_system_call(u64 id, unsigned thread, int64_t number, u64 first, u64 a2, u64 a3,
                           u64 a4, u64 a5, u64 a6, u64 a7, u64 a8) {
    if (number != CLOSE || (int32_t)first != MARK) return;
    u64 total = 0;
    for (int i = 0; i < THREADS; i++) total += counts[i].executed;
    FILE *file = fopen(getenv("ICOUNT_FILE"), "a");
    if (!file) perror("ICOUNT_FILE"), abort();
    fprintf(file, "%" PRIu64 "\n", total);
    fclose(file);
}

int qemu_plugin_install(u64 id, const void *info, int argc, char **argv) {
    qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation);
    qemu_plugin_register_vcpu_syscall_cb(id, on_system_call);
    return 0;
}
