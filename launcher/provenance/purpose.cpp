#include "launcher/provenance/purpose.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/job/expand.h"
#include "launcher/job/word_list.h"
#include "launcher/provenance/file_kinds.h"
#include "launcher/provenance/words.h"

namespace sgang::provenance {
namespace {

enum class Purpose : uint8_t { unknown, training, other };

// The first word that tells decides: train_generator.py trains, and eval_trained.py does not.
Purpose purpose_of(std::string_view name, bool of_job = false) {
  Purpose purpose = Purpose::unknown;
  for (const std::string& word : letters_in(name)) {
    if (spec::is_one_of("distill* finetun* fit pretrain* sft train*", word))
      return Purpose::training;
    if (spec::is_one_of("convert* download* eval* export* infer* inspect* plot* prep* "
                        "report* serve tensorboard upload* visuali*",
                        word))
      return Purpose::other;
    // People also name a training after its task, or call it a test.
    if (!of_job && spec::is_one_of("analy* bench* generate generation* merge* predict "
                                   "prediction* sample score scoring test* valid*",
                                   word))
      purpose = Purpose::other;
  }
  return purpose;
}

}  // namespace

bool trains(const std::string& name, const Request& request, bool other_command) {
  const std::vector<std::string> programs = split(request.program, ' ');
  std::set<Purpose> purposes;
  for (const fs::path program : programs) purposes.insert(purpose_of(program.filename().native()));
  if (purposes.contains(Purpose::training)) return true;
  if (purposes == std::set{Purpose::other} || purpose_of(name, true) == Purpose::other)
    return false;
  return !other_command || std::ranges::any_of(programs, is_code);
}

bool turns_from_training(const Request& before, const Request& now) {
  const std::vector<std::string> old = split(spec::value_of(before.settings, "command"), ' ');
  const std::set<std::string> known(old.begin(), old.end());
  return std::ranges::any_of(split(spec::value_of(now.settings, "command"), ' '),
                             [&](const std::string& word) {
                               return !known.contains(word) && purpose_of(word) == Purpose::other;
                             });
}

}  // namespace sgang::provenance
