// A C entry to llama.cpp's own fit. It is compiled with that project's common/fit.cpp.
#include "common.h"
#include "fit.h"
#include "log.h"

// What that file needs of the rest of common/, which takes minutes to compile.
int common_log_get_verbosity_thold() { return -1; }
common_log * common_log_main() { return nullptr; }
void common_log_add(common_log *, ggml_log_level, const char *, ...) {}
bool common_log_get_jsonl() { return false; }
void common_log_add_json(common_log *, const char *, const common_json &) {}
llama_model * common_model_load(const std::vector<std::string> & paths, const llama_model_params & params) {
    return llama_model_load_from_file(paths.front().c_str(), params);
}

// Changes the parameters to fit, and gives the bytes of weights on the GPUs, or -1.
extern "C" __attribute__((visibility("default"))) int64_t fit(
    const char * path, llama_model_params * model, llama_context_params * context, size_t * margins) {
    static std::vector<float> split(llama_max_devices());
    static std::vector<llama_model_tensor_buft_override> overrides(llama_max_tensor_buft_overrides());
    std::fill(split.begin(), split.end(), 0.0f);
    overrides[0] = {};
    const uint32_t least_context = 4096;  // llama-server's --fit-ctx
    if (common_fit_params({path}, model, context, split.data(), overrides.data(), margins,
                          least_context, nullptr, GGML_LOG_LEVEL_ERROR)) {
        return -1;
    }
    int64_t weights = 0;
    for (const auto & row : common_fit_measure({path}, model, context, nullptr, nullptr, GGML_LOG_LEVEL_ERROR)) {
        weights += row.kind == common_memory_breakdown_row::DEVICE ? row.model : 0;
    }
    return weights;
}
