#include "launcher/provenance/file_kinds.h"

#include <algorithm>

#include "launcher/provenance/words.h"
#include "launcher/store/environment.h"

namespace sgang::provenance {

bool is_code(const fs::path& name) {
  return name.filename() == "Makefile" ||
         store::is_among(name.extension(), ".py .sh .bash .jl .R .lua .c .cc .cpp .cu .h .hpp");
}

bool is_source(const fs::path& name) {
  return is_code(name) || store::is_among(name.extension(), ".yaml .yml .toml .gin .cfg .ini .env");
}

bool is_weights(const fs::path& name) {
  return store::is_among(name.extension(),
                         ".pt .pth .bin .safetensors .ckpt .h5 .keras .gguf .distcp .msgpack .nemo "
                         ".onnx .pb .data-0*");
}

bool is_data(const fs::path& name) {
  return store::is_among(name.extension(), ".json .jsonl .txt .csv .tsv .npy .npz .pkl");
}

bool is_log(const fs::path& name) {
  return store::is_among(name.extension(), ".log .err") ||
         store::is_among(
             name.filename(),
             "events.out.tfevents.* log.txt nohup.out stderr stderr.txt stdout stdout.txt") ||
         (name.extension() == ".out" && name.filename().native().starts_with("slurm-"));
}

bool describes_a_run(const fs::path& name) {
  return store::is_among(name.filename(), ".hydra metrics.csv wandb") ||
         (store::is_among(name.stem(), "args config hparams hyp opt") &&
          store::is_among(name.extension(), ".json .txt .yaml .yml"));
}

bool suggests_output(std::string_view text) {
  return std::ranges::any_of(letters_in(text), [](const std::string& word) {
    return store::is_among(word,
                           "cache dump history log logs loss losses metric* out output* pred* "
                           "progress report result* save score* state stats status summary trace");
  });
}

}  // namespace sgang::provenance
