// A checkpoint that is a map.

#ifndef KERNELS_TESTS_MAP_FILE_H_
#define KERNELS_TESTS_MAP_FILE_H_

#include <cstring>
#include <map>
#include <utility>

#include "kernels/checkpoint/save.h"
#include "kernels/tests/float_table.h"
#include "kernels/tests/testing.h"

namespace tfra_compat::testing {

struct MapFile : TensorReader, TensorWriter {
  void Write(const std::string& name, const TensorInfo& info, const void* data) override {
    size_t size = info.dtype == "int64" ? 8 : info.dtype == "uint8" ? 1 : 4;
    for (const int64_t dim : info.shape) size *= dim;
    const std::string bytes = size ? std::string(static_cast<const char*>(data), size) : "";
    EXPECT(tensors.insert({name, {info, bytes}}).second);
  }
  // It keeps only the alias. Tests of the ops see to the tensor that stock TensorFlow reads.
  std::unique_ptr<Appender> Begin(const StockTensor& tensor, size_t lane) override {
    struct InMemory : Appender {
      InMemory(MapFile& file, const StockTensor& tensor) : file(file), tensor(tensor) {}
      void Append(const char* data, size_t size) override {
        bytes.append(data, size);
        if (file.on_append) file.on_append();
      }
      void Commit() override {
        if (tensor.slice) tensor.whole.shape[0] = tensor.slice->count;
        file.Write(tensor.alias, tensor.whole, bytes.data());
      }
      MapFile& file;
      StockTensor tensor;
      std::string bytes;
    };
    lanes = std::max(lanes, lane + 1);
    return std::make_unique<InMemory>(*this, tensor);
  }
  void ReadOn(const std::string& name, size_t size, ReadPosition& at, std::string* bytes) override {
    *bytes = tensors.at(name).second.substr(std::exchange(at.offset, at.offset + size), size);
  }
  std::optional<TensorInfo> Find(const std::string& name) override {
    return tensors.count(name) ? std::optional(tensors[name].first) : std::nullopt;
  }
  std::vector<std::string> NamesStartingWith(const std::string& prefix, size_t limit) override {
    std::vector<std::string> names;
    for (auto at = tensors.lower_bound(prefix); at != tensors.end() && names.size() < limit; ++at) {
      if (at->first.rfind(prefix, 0) != 0) break;
      names.push_back(at->first);
    }
    return names;
  }
  std::vector<RowRange> StoredRanges(const std::string& name) override {
    return {{0, tensors.at(name).first.shape[0]}};
  }
  void Stream(const std::string& name, RowRange range, int64_t,
              const std::function<void(RowRange, const char*)>& visit) override {
    visit(range, tensors.at(name).second.data());
  }
  void Read(const std::string& name, std::string* bytes) override {
    *bytes = tensors.at(name).second;
  }
  std::unique_ptr<TensorReader> OpenBase(const std::string& id) override {
    if (!bases || !bases->count(id)) Fail(ErrorCode::kDataLoss, "there is no base ", id);
    return std::make_unique<MapFile>(bases->at(id));
  }

  // Checksums catch accidents, so this damages what the checksums would have been computed on.
  void Damage(std::mt19937_64& random) {
    const auto victim = std::next(tensors.begin(), random() % tensors.size());
    auto& [info, bytes] = victim->second;
    const Ids absurd = {-1, 0, 1, 2, 1 << 20, int64_t{1} << 40, INT64_MAX, INT64_MIN};
    if (random() % 4 == 0 || bytes.empty()) {
      tensors.erase(victim);
    } else if (info.dtype == "int64") {
      std::memcpy(&bytes[random() % info.shape[0] * 8], &absurd[random() % absurd.size()], 8);
    } else if (info.dtype == "uint8") {
      bytes[random() % bytes.size()] ^= 1;
    } else {
      bytes.resize(bytes.size() / info.shape[0] * (info.shape[0] - 1));
      --info.shape[0];
    }
  }

  std::map<std::string, std::pair<TensorInfo, std::string>> tensors;
  const std::map<std::string, MapFile>* bases = nullptr;
  std::function<void()> on_append;
  size_t lanes = 0;
};

struct MapBases : BaseStore {
  bool Has(const std::string& id) override { return files.count(id); }
  std::string Create(const std::function<void(TensorWriter&)>& write) override {
    MapFile file;
    write(file);
    if (std::exchange(fails_once, false)) Fail(ErrorCode::kResourceExhausted, "the disk is full");
    const std::string id = std::to_string(files.size());
    files[id] = std::move(file);
    return id;
  }
  void Sweep(const std::string&) override {}

  std::map<std::string, MapFile> files;
  bool fails_once = false;
};

}  // namespace tfra_compat::testing

#endif  // KERNELS_TESTS_MAP_FILE_H_
