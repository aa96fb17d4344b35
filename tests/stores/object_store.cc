// Two object stores in memory, as a file-system plugin of TensorFlow. object_store.py drives it.
//
// `s3like://` has the habits of tensorflow-io's s3_filesystem.cc, and `gcslike://` those of
// TensorFlow's gcs_file_system.cc. In both, a folder is only a part of its objects' names, `a//b`
// is not `a/b`, an object appears whole when it is closed, and a rename is a copy and a deletion.
//
//                          s3like                           gcslike
//   making a folder        does nothing                     leaves a marker, `folder/`
//   a folder in a listing  `name`                           `name/`
//   renaming               every name that starts so        one object, or a folder
//   a missing source       renames and deletes without error
//   an empty object        cannot be copied or renamed
//   a failed stat          is NotFound
//   an open file           reads what is asked for          fetches a buffer at a time, and keeps
//   it a file left unclosed   is lost                          is uploaded

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <string>

#include "tensorflow/c/experimental/filesystem/filesystem_interface.h"

namespace {

using std::string;
using Lock = std::lock_guard<std::recursive_mutex>;

struct Store {
  std::recursive_mutex mutex;
  std::map<string, string> objects;
  string log;  // A line for each event: its kind, a number and a path.
  size_t buffer_bytes = 64 << 20;
  // Operations of this kind fail on paths that contain this text, once `spared` have passed.
  string failing_kind, failing_text;
  long spared = 0;
}& store = *new Store;

bool StartsWith(const string& text, const string& start) { return text.rfind(start, 0) == 0; }
bool IsS3(const string& path) { return StartsWith(path, "s3like"); }
string AsFolder(const string& path) { return path.back() == '/' ? path : path + "/"; }

void Note(const char* kind, size_t number, const string& path) {
  store.log += string(kind) + " " + std::to_string(number) + " " + path + "\n";
}

bool Error(TF_Status* status, TF_Code code, const string& message) {
  TF_SetStatus(status, code, message.c_str());
  return false;
}

// "change" stands for both "write" and "delete".
bool Allowed(const string& kind, const string& path, TF_Status* status) {
  TF_SetStatus(status, TF_OK, "");
  const bool changes = kind == "write" || kind == "delete";
  const bool matches = store.failing_kind == kind || (store.failing_kind == "change" && changes);
  if (!matches || path.find(store.failing_text) == string::npos || store.spared-- > 0) return true;
  Note("failure", 0, path);
  return Error(status, kind == "stat" && IsS3(path) ? TF_NOT_FOUND : TF_UNKNOWN,
               "the store failed to " + kind + " " + path);
}

std::set<string> NamesStartingWith(const string& start) {
  std::set<string> names;
  for (auto each = store.objects.lower_bound(start);
       each != store.objects.end() && StartsWith(each->first, start); ++each) {
    names.insert(each->first);
  }
  return names;
}

// Reading

struct Reader {
  string path;
  bool has_buffer = false;
  size_t start = 0, end = 0;
};

void OpenToRead(const TF_Filesystem*, const char* path, TF_RandomAccessFile* file, TF_Status*) {
  const Lock lock(store.mutex);
  Note("open", 0, path);
  file->plugin_file = new Reader{path};
}

void CloseReader(TF_RandomAccessFile* file) {
  const Lock lock(store.mutex);
  const auto* reader = static_cast<Reader*>(file->plugin_file);
  Note("close", 0, reader->path);
  if (reader->has_buffer) Note("free", store.buffer_bytes, reader->path);
  delete reader;
}

int64_t Read(const TF_RandomAccessFile* file, uint64_t offset, size_t n, char* out,
             TF_Status* status) {
  const Lock lock(store.mutex);
  Reader& reader = *static_cast<Reader*>(file->plugin_file);
  if (!Allowed("read", reader.path, status)) return -1;
  const auto found = store.objects.find(reader.path);
  if (found == store.objects.end()) return Error(status, TF_NOT_FOUND, reader.path), -1;
  const string& bytes = found->second;
  const size_t start = std::min<size_t>(offset, bytes.size());
  const size_t end = std::min(start + n, bytes.size());
  if (IsS3(reader.path) || n > store.buffer_bytes) {
    Note("fetch", end - start, reader.path);
  } else if (start < reader.start || end > reader.end) {
    if (!reader.has_buffer) Note("allocate", store.buffer_bytes, reader.path);
    reader.has_buffer = true;
    reader.start = reader.start <= start && start < reader.end ? reader.end : start;
    reader.end = std::min(reader.start + store.buffer_bytes, bytes.size());
    Note("fetch", reader.end - reader.start, reader.path);
  }
  std::memcpy(out, bytes.data() + start, end - start);
  if (end - start < n) Error(status, TF_OUT_OF_RANGE, "read fewer bytes than were asked for");
  return end - start;
}

// Writing

struct Writer {
  string path, bytes;
  bool has_news;
};

Writer& WriterOf(const TF_WritableFile* file) { return *static_cast<Writer*>(file->plugin_file); }

void OpenToWrite(const TF_Filesystem*, const char* path, TF_WritableFile* file, TF_Status*) {
  file->plugin_file = new Writer{path, "", !IsS3(path)};
}

void OpenToAppend(const TF_Filesystem*, const char* path, TF_WritableFile* file, TF_Status*) {
  const Lock lock(store.mutex);
  const auto found = store.objects.find(path);
  file->plugin_file =
      new Writer{path, found == store.objects.end() ? "" : found->second, !IsS3(path)};
}

void Append(const TF_WritableFile* file, const char* bytes, size_t n, TF_Status*) {
  WriterOf(file).bytes.append(bytes, n);
  WriterOf(file).has_news = true;
}

int64_t Tell(const TF_WritableFile* file, TF_Status*) { return WriterOf(file).bytes.size(); }

void Upload(const TF_WritableFile* file, TF_Status* status) {
  const Lock lock(store.mutex);
  Writer& writer = WriterOf(file);
  if (!writer.has_news || !Allowed("write", writer.path, status)) return;
  Note("upload", writer.bytes.size(), writer.path);
  store.objects[writer.path] = writer.bytes;
  writer.has_news = false;
}

void ForgetWriter(TF_WritableFile* file) {
  TF_Status* ignored = TF_NewStatus();
  if (!IsS3(WriterOf(file).path)) Upload(file, ignored);
  TF_DeleteStatus(ignored);
  delete &WriterOf(file);
}

// Names

void Stat(const TF_Filesystem*, const char* name, TF_FileStatistics* stats, TF_Status* status) {
  const Lock lock(store.mutex);
  const string path = name;
  if (!Allowed("stat", path, status)) return;
  const bool is_bucket = std::count(path.begin(), path.end() - 1, '/') <= 2;
  if (const auto found = store.objects.find(path); found != store.objects.end()) {
    *stats = {static_cast<int64_t>(found->second.size()), 0, path.back() == '/'};
  } else if (is_bucket || !NamesStartingWith(AsFolder(path)).empty()) {
    *stats = {0, 0, true};
  } else {
    Error(status, TF_NOT_FOUND, "Object " + path + " does not exist");
  }
}

void Exists(const TF_Filesystem*, const char* path, TF_Status* status) {
  TF_FileStatistics ignored;
  Stat(nullptr, path, &ignored, status);
}

int List(const TF_Filesystem*, const char* path, char*** entries, TF_Status* status) {
  const Lock lock(store.mutex);
  if (!Allowed("list", path, status)) return -1;
  const string folder = AsFolder(path);
  std::set<string> children;
  for (const string& name : NamesStartingWith(folder)) {
    const size_t slash = name.find('/', folder.size());
    const size_t end = slash == string::npos ? name.size() : slash + !IsS3(name);
    if (end > folder.size()) children.insert(name.substr(folder.size(), end - folder.size()));
  }
  char** next = *entries = static_cast<char**>(std::calloc(children.size() + 1, sizeof(char*)));
  for (const string& child : children) *next++ = strdup(child.c_str());
  return children.size();
}

void MakeFolder(const TF_Filesystem*, const char* path, TF_Status* status) {
  const Lock lock(store.mutex);
  if (IsS3(path) || !NamesStartingWith(AsFolder(path)).empty()) return;
  if (Allowed("write", path, status)) store.objects[AsFolder(path)];
}

void Delete(const TF_Filesystem*, const char* path, TF_Status* status) {
  const Lock lock(store.mutex);
  if (!Allowed("delete", path, status)) return;
  if (!store.objects.erase(path) && !IsS3(path)) Error(status, TF_NOT_FOUND, path);
}

void DeleteFolder(const TF_Filesystem*, const char* path, TF_Status* status) {
  const Lock lock(store.mutex);
  const std::set<string> names = NamesStartingWith(AsFolder(path));
  if (names == std::set{AsFolder(path)}) return Delete(nullptr, AsFolder(path).c_str(), status);
  if (!names.empty()) Error(status, TF_FAILED_PRECONDITION, "Cannot delete a non-empty directory");
}

void Copy(const TF_Filesystem*, const char* from, const char* to, TF_Status* status) {
  const Lock lock(store.mutex);
  const auto found = store.objects.find(from);
  if (found == store.objects.end()) {
    Error(status, TF_NOT_FOUND, from);
  } else if (IsS3(from) && found->second.empty()) {
    Error(status, TF_FAILED_PRECONDITION, "Source is a directory or empty file");
  } else if (Allowed("write", to, status)) {
    Note("copy", found->second.size(), to);
    store.objects[to] = found->second;
  }
}

void Rename(const TF_Filesystem*, const char* from, const char* to, TF_Status* status) {
  const Lock lock(store.mutex);
  std::set<string> names = NamesStartingWith(IsS3(from) ? from : AsFolder(from));
  if (names.empty() && !IsS3(from)) names = {from};
  for (const string& name : names) {
    Copy(nullptr, name.c_str(), (to + name.substr(std::strlen(from))).c_str(), status);
    if (TF_GetCode(status) == TF_OK) Delete(nullptr, name.c_str(), status);
    if (TF_GetCode(status) != TF_OK) return;
  }
}

// TensorFlow copies the tables, and frees them.
template <typename Table>
Table& Allocate(Table*& table, size_t count = 1) {
  return *(table = static_cast<Table*>(std::calloc(count, sizeof(Table))));
}

void Provide(TF_FilesystemPluginOps& plugin, const char* scheme) {
  TF_SetFilesystemVersionMetadata(&plugin);
  plugin.scheme = strdup(scheme);
  Allocate(plugin.random_access_file_ops) = {CloseReader, Read};
  Allocate(plugin.writable_file_ops) = {ForgetWriter, Append, Tell, Upload, Upload, Upload};
  TF_FilesystemOps& ops = Allocate(plugin.filesystem_ops);
  ops.init = [](TF_Filesystem*, TF_Status*) {};
  ops.cleanup = [](TF_Filesystem*) {};
  ops.translate_name = [](const TF_Filesystem*, const char* path) { return strdup(path); };
  ops.new_random_access_file = OpenToRead;
  ops.new_writable_file = OpenToWrite;
  ops.new_appendable_file = OpenToAppend;
  ops.create_dir = ops.recursively_create_dir = MakeFolder;
  ops.delete_file = Delete;
  ops.delete_dir = DeleteFolder;
  ops.copy_file = Copy;
  ops.rename_file = Rename;
  ops.path_exists = Exists;
  ops.stat = Stat;
  ops.get_children = List;
}

}  // namespace

extern "C" {

void TF_InitPlugin(TF_FilesystemPluginInfo* info) {
  info->plugin_memory_allocate = std::malloc;
  info->plugin_memory_free = std::free;
  info->num_schemes = 2;
  Allocate(info->ops, 2);
  Provide(info->ops[0], "s3like");
  Provide(info->ops[1], "gcslike");
}

const char* TakeLog() {
  const Lock lock(store.mutex);
  static string taken;
  taken.swap(store.log);
  store.log.clear();
  return taken.c_str();
}

void Configure(size_t buffer_bytes, const char* kind, const char* text, long spared) {
  const Lock lock(store.mutex);
  store.buffer_bytes = buffer_bytes;
  store.failing_kind = kind, store.failing_text = text, store.spared = spared;
}
}
