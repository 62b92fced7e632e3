/* A stand-in for libnvidia-ml, with the signatures, units and return codes of NVML's API reference.
 * It reads GPU i's values from the files in $FAKE_NVML/i/, and a missing file is "not supported". */

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3 };

typedef struct { char legacy_id[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; } Pci;
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned gpu, memory; } Rates;

/* A handle is the GPU's index plus one. */
static int scan(uintptr_t gpu, const char *name, const char *format, void *value) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%u/%s", getenv("FAKE_NVML"), (unsigned) gpu - 1, name);
    FILE *file = fopen(path, "r");
    if (!file) return NOT_SUPPORTED;
    int fields = fscanf(file, format, value);
    fclose(file);
    return fields == 1 ? SUCCESS : NOT_SUPPORTED;
}

int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }

int nvmlDeviceGetPciInfo_v3(uintptr_t gpu, Pci *pci) { return scan(gpu, "pci_id", "%31s", pci->bus_id); }
int nvmlDeviceGetUUID(uintptr_t gpu, char *uuid, unsigned size) { return scan(gpu, "uuid", "%79s", uuid); }
int nvmlDeviceGetPowerUsage(uintptr_t gpu, unsigned *power) { return scan(gpu, "milliwatts", "%u", power); }
int nvmlDeviceGetUtilizationRates(uintptr_t gpu, Rates *rates) { return scan(gpu, "percent", "%u", &rates->gpu); }

int nvmlDeviceGetTemperature(uintptr_t gpu, int sensor, unsigned *celsius) {
    return sensor ? INVALID_ARGUMENT : scan(gpu, "celsius", "%u", celsius);
}

int nvmlDeviceGetMemoryInfo(uintptr_t gpu, Memory *memory) {
    if (scan(gpu, "total", "%llu", &memory->total) || scan(gpu, "used", "%llu", &memory->used)) return NOT_SUPPORTED;
    memory->free = memory->total - memory->used;
    return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    Pci pci;
    for (*count = 0; nvmlDeviceGetPciInfo_v3(*count + 1, &pci) == SUCCESS; ++*count) {}
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *gpu) {
    *gpu = index + 1;
    return SUCCESS;
}
