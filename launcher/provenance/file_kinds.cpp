#include "launcher/provenance/file_kinds.h"

#include <algorithm>

#include "launcher/job/word_list.h"
#include "launcher/provenance/words.h"
#include "launcher/store/environment.h"

namespace sgang::provenance {

bool is_code(const fs::path& name) {
  return name.filename() == "Makefile" ||
         spec::is_one_of(".py .sh .bash .jl .R .lua .c .cc .cpp .cu .h .hpp",
                         name.extension().native());
}

bool is_source(const fs::path& name) {
  return is_code(name) ||
         spec::is_one_of(".yaml .yml .toml .gin .cfg .ini .env", name.extension().native());
}

bool is_weights(const fs::path& name) {
  return spec::is_one_of(
      ".pt .pth .bin .safetensors .ckpt .h5 .keras .gguf .distcp .msgpack .nemo "
      ".onnx .pb .data-0*",
      name.extension().native());
}

bool is_data(const fs::path& name) {
  return spec::is_one_of(".json .jsonl .txt .csv .tsv .npy .npz .pkl", name.extension().native());
}

bool is_log(const fs::path& name) {
  return spec::is_one_of(".log .err", name.extension().native()) ||
         spec::is_one_of(
             "events.out.tfevents.* log.txt nohup.out stderr stderr.txt stdout stdout.txt",
             name.filename().native()) ||
         (name.extension() == ".out" && name.filename().native().starts_with("slurm-"));
}

bool describes_a_run(const fs::path& name) {
  return spec::is_one_of(".hydra metrics.csv wandb", name.filename().native()) ||
         (spec::is_one_of("args config hparams hyp opt", name.stem().native()) &&
          spec::is_one_of(".json .txt .yaml .yml", name.extension().native()));
}

bool suggests_output(std::string_view text) {
  return std::ranges::any_of(letters_in(text), [](const std::string& word) {
    return spec::is_one_of(
        "cache dump history log logs loss losses metric* out output* pred* "
        "progress report result* save score* state stats status summary trace",
        word);
  });
}

}  // namespace sgang::provenance
