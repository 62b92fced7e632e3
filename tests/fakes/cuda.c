// A ggml backend that computes on the CPU, and behaves as CUDA's does when a card is short or full.
// It is preloaded, and takes the RPC backend's place in ggml's registry.
//
// $FAKE_CUDA/N holds card N's size and what other programs use of it. Each process that opens
// the card adds its id to N.opened.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ggml-backend-impl.h"
#include "ggml-cpu.h"

#define MOST_CARDS 4
#define CONTEXT_BYTES (1L << 20)

struct card {
    struct ggml_backend_device device;
    struct ggml_backend_buffer_type memory;
    int number;
    bool is_open;
    long used;
    char name[16], pci_id[16];
};

static struct card cards[MOST_CARDS], *current = cards;
static size_t count;
static struct ggml_backend_buffer_type pinned;
static void (*free_on_host)(ggml_backend_buffer_t);

static ggml_backend_dev_t cpu(void) { return ggml_backend_reg_dev_get(ggml_backend_cpu_reg(), 0); }

static FILE *open_file(int number, const char *suffix, const char *mode) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%d%s", getenv("FAKE_CUDA"), number, suffix);
    return fopen(path, mode);
}

static long left(struct card *card, size_t *total) {
    long taken;
    FILE *file = open_file(card->number, "", "r");
    GGML_ASSERT(fscanf(file, "%zu %ld", total, &taken) == 2);
    fclose(file);
    return (long) *total - taken - card->used;
}

// A process starts on its first card. It aborts if it moves to another that is full.
static bool open_card(struct card *card) {
    size_t total;
    if (!card->is_open && left(card, &total) >= CONTEXT_BYTES) {
        FILE *file = open_file(card->number, ".opened", "a");
        fprintf(file, "%d\n", getpid());
        fclose(file);
        card->is_open = true;
    }
    if (!card->is_open && card != current) GGML_ABORT("CUDA error: out of memory");
    current = card;
    return card->is_open;
}

static void use_card(struct card *card) {
    if (!open_card(card)) GGML_ABORT("CUDA error: out of memory");
}

static void free_buffer(ggml_backend_buffer_t buffer) {
    ((struct card *) buffer->buft->device)->used -= buffer->size;
    free_on_host(buffer);
}

static ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) {
    struct card *card = (struct card *) type->device;
    size_t total;
    use_card(card);
    if ((long) size > left(card, &total)) return NULL;
    ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size);
    card->used += size;
    free_on_host = buffer->iface.free_buffer;
    buffer->iface.free_buffer = free_buffer;
    buffer->buft = type;
    return buffer;
}

static void get_memory(ggml_backend_dev_t device, size_t *free, size_t *total) {
    *free = *total = 0;
    if (open_card((struct card *) device)) {
        long bytes = left((struct card *) device, total);
        *free = bytes > 0 ? bytes : 0;
    }
}

static const char *device_name(ggml_backend_dev_t device) { return ((struct card *) device)->name; }
static const char *description(ggml_backend_dev_t device) { return "A stand-in card"; }
static enum ggml_backend_dev_type type(ggml_backend_dev_t device) { return GGML_BACKEND_DEVICE_TYPE_GPU; }
static ggml_backend_buffer_type_t memory(ggml_backend_dev_t device) { return &((struct card *) device)->memory; }
static ggml_backend_buffer_type_t host_memory(ggml_backend_dev_t device) { return &pinned; }
static const char *memory_name(ggml_backend_buffer_type_t type) { return device_name(type->device); }
static const char *pinned_name(ggml_backend_buffer_type_t type) { return "CUDA_Host"; }
static bool can_run(ggml_backend_dev_t device, const struct ggml_tensor *op) { return ggml_backend_dev_supports_op(cpu(), op); }
static bool can_read(ggml_backend_dev_t device, ggml_backend_buffer_type_t type) { return type == memory(device); }

static void get_properties(ggml_backend_dev_t device, struct ggml_backend_dev_props *properties) {
    properties->name = device_name(device);
    properties->description = description(device);
    properties->type = type(device);
    properties->device_id = ((struct card *) device)->pci_id;
    properties->caps.mmap_support = true;
    get_memory(device, &properties->memory_free, &properties->memory_total);
}

static ggml_backend_t start(ggml_backend_dev_t device, const char *options) {
    use_card((struct card *) device);
    ggml_backend_t backend = ggml_backend_cpu_init();
    ggml_backend_cpu_set_n_threads(backend, 1);
    backend->device = device;
    return backend;
}

static const char *backend_name(ggml_backend_reg_t backend) { return "CUDA"; }
static size_t device_count(ggml_backend_reg_t backend) { return count; }
static ggml_backend_dev_t device_at(ggml_backend_reg_t backend, size_t index) { return &cards[index].device; }

ggml_backend_reg_t ggml_backend_rpc_reg(void) {
    static struct ggml_backend_reg backend = {GGML_BACKEND_API_VERSION, {backend_name, device_count, device_at}};
    char *visible = strdup(getenv("CUDA_VISIBLE_DEVICES") ?: "0,1,2,3");
    for (char *entry = strtok(visible, ","); entry; entry = strtok(NULL, ",")) {
        FILE *file = open_file(atoi(entry), "", "r");
        if (!file) break;
        fclose(file);
        struct card *card = &cards[count];
        card->number = atoi(entry);
        sprintf(card->name, "CUDA%zu", count++);
        sprintf(card->pci_id, "0000:%02x:00.0", 0xa1 + card->number);
        card->device = (struct ggml_backend_device) {{
            .get_name = device_name, .get_description = description, .get_memory = get_memory,
            .get_type = type, .get_props = get_properties, .init_backend = start,
            .get_buffer_type = memory, .get_host_buffer_type = host_memory,
            .supports_op = can_run, .supports_buft = can_read,
        }, &backend};
        card->memory = (struct ggml_backend_buffer_type) {{
            .get_name = memory_name, .alloc_buffer = allocate,
            .get_alignment = ggml_backend_cpu_buffer_type()->iface.get_alignment,
        }, &card->device};
    }
    // Whichever card asks for pinned memory, it belongs to the first.
    pinned = *ggml_backend_cpu_buffer_type();
    pinned.iface.get_name = pinned_name;
    pinned.device = &cards[0].device;
    return &backend;
}
