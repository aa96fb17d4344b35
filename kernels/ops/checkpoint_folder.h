// Where a checkpoint lies, and what lies beside it: bases of incremental saves, TFRA's raw files.

#ifndef KERNELS_OPS_CHECKPOINT_FOLDER_H_
#define KERNELS_OPS_CHECKPOINT_FOLDER_H_

#include <memory>
#include <string>

#include "kernels/checkpoint/tensor_file.h"

namespace tfra_compat {

// S3 can neither copy nor rename an empty file. A data file that holds no tensor holds this.
inline constexpr char kFiller[] = "\n";

// Empty for a local path, with or without `file://`.
std::string SchemeOf(const std::string& path);
std::string FolderOf(const std::string& path);
std::string Beside(const std::string& path, const std::string& name);

// These three take the prefix of a checkpoint, which may be a Saver's temporary one.
std::string FinalPlaceOf(const std::string& prefix);
// The same text, however the path to a local folder is spelled.
std::string FullFolderOf(const std::string& prefix);
bool IsPartOfExport(const std::string& prefix);

std::string BasePath(const std::string& checkpoint, const std::string& id);

std::unique_ptr<TensorReader> OpenRawFilesIn(const std::string& folder);
// Looks where TFRA's Saver would. Empty if there is no such folder.
std::string RawFolderBeside(const std::string& checkpoint);

}  // namespace tfra_compat

#endif  // KERNELS_OPS_CHECKPOINT_FOLDER_H_
