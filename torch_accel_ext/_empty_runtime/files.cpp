// Keeps a program whose values mean nothing from changing anyone's files. It
// stands before the C library, so it also sees writers in C++ and Rust, and
// child processes. It acts only where TORCH_ACCEL_EXT_SCRATCH names a folder.
//
// A file that was there before is never changed: the program writes to a copy,
// and a removal only seems to succeed. A new file is made in its place and
// noted, so that whoever started the program can remove it. The folder holds:
//
//   made/ID     for each new file. An ID is a device and an inode
//   copies/ID   what the program has made of an earlier file
//   gone/ID     for each earlier file that it believes it has removed
//   new, spared the paths of new and of earlier files, each ended by a 0
//   notes       lines of emptyRuntimeNote
//   offline     from now on, a connection could upload a file, and is refused
//
// TORCH_ACCEL_EXT_CACHES has a line for the start of each path that stays open.

#undef _FORTIFY_SOURCE

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

#include "renames.h"

// The function that we stand before.
#define NEXT(name)                                                  \
  ([] {                                                             \
    static const auto next =                                        \
        reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name)); \
    return next;                                                    \
  }())

extern "C" void emptyRuntimeNote(const char* kind, const char* text);

namespace {

using std::string;

// To change a larger file in place, we would have to fill the scratch folder.
constexpr off_t kLargestCopy = off_t(4) << 30;

// Never destroyed, because files are still opened at exit.
const string& variable(const char* name) {
  const char* value = getenv(name);
  return *new string(value ? value : "");
}
const string& scratch() {
  static const string& folder = variable("TORCH_ACCEL_EXT_SCRATCH");
  return folder;
}

void append(const string& name, const string& text) {
  const int flags = O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC;
  const string path = scratch() + "/" + name;
  const int file = NEXT(openat)(AT_FDCWD, path.c_str(), flags, 0600);
  if (file < 0 || write(file, text.data(), text.size()) < 0) {
    // A file that is not noted would stay behind.
    perror("torch_accel_ext: cannot write to the scratch folder");
    _exit(1);
  }
  close(file);
}

bool isUnder(const string& path, const string& folder) {
  return (path + "/").rfind(folder + "/", 0) == 0;
}

bool isCache(const string& path) {
  static const string& caches = variable("TORCH_ACCEL_EXT_CACHES");
  for (size_t from = 0, to; from < caches.size(); from = to + 1) {
    to = std::min(caches.find('\n', from), caches.size());
    if ((path + "/").rfind(caches.substr(from, to - from), 0) == 0) {
      return true;
    }
  }
  return isUnder(path, scratch()) ||
         (path + "/").find("/__pycache__/") != string::npos;
}

// A name in a folder, as the functions that end in "at" take it.
struct File {
  int folder;
  const char* name;
  bool follows; // A link in the last place.
  struct stat status = {};
  bool exists = false;

  File(int folder, const char* name, bool follows)
      : folder(folder), name(name), follows(follows) {
    const int before = errno;
    exists = !scratch().empty() && name &&
             !fstatat(folder, name, &status, AT_SYMLINK_NOFOLLOW);
    // The program may believe that it has put a file in the link's place.
    if (follows && S_ISLNK(status.st_mode) && !has("copies")) {
      exists = !fstatat(folder, name, &status, 0);
    }
    errno = before;
  }

  string entry(const char* kind) const {
    return kind + ("/" + std::to_string(status.st_dev)) + "-" +
           std::to_string(status.st_ino);
  }
  string pathOf(const char* kind) const {
    return scratch() + "/" + entry(kind);
  }
  bool has(const char* kind) const {
    const int before = errno;
    const bool isThere = exists && !access(pathOf(kind).c_str(), F_OK);
    errno = before;
    return isThere;
  }
  void drop(const char* kind) const {
    NEXT(unlinkat)(AT_FDCWD, pathOf(kind).c_str(), 0);
  }

  // From the root, and without links.
  string path() const {
    string whole = name, last;
    if (name[0] != '/') {
      const string fd = "fd/" + std::to_string(folder);
      whole = "/proc/self/" + (folder == AT_FDCWD ? "cwd" : fd) + "/" + whole;
    }
    if (!exists || S_ISLNK(status.st_mode)) {
      last = whole.substr(whole.rfind('/'));
      whole.resize(whole.size() - last.size() + 1);
    }
    char resolved[PATH_MAX];
    return (realpath(whole.c_str(), resolved) ? resolved : whole) + last;
  }

  // Whether it was there before the program, and is no stream and no cache.
  bool isEarlier() const {
    const auto mode = status.st_mode;
    if (!exists || !(S_ISREG(mode) || S_ISDIR(mode) || S_ISLNK(mode))) {
      return false;
    }
    for (const char* system :
         {"/proc", "/sys", "/dev/fd", "/dev/stdout", "/dev/stderr"}) {
      if (isUnder(name, system)) {
        return false;
      }
    }
    return !has("made") && !isCache(path());
  }

  // Notes it as new, if the call that gave this result has made it.
  template <typename Result>
  Result made(Result result, bool hasWorked) const {
    const File now(folder, hasWorked ? name : nullptr, follows);
    if (now.exists && !isCache(now.path())) {
      append(now.entry("made"), "");
      append("new", now.path() + '\0');
    }
    return result;
  }
  int made(int result) const {
    return made(result, result >= 0);
  }

  // After a call that may have removed it. Its inode can then be anyone's.
  int removed(int result) const {
    if (!result && exists && (S_ISDIR(status.st_mode) || status.st_nlink < 2)) {
      drop("made");
    }
    return result;
  }

  int pretendToRemove() const {
    append(entry("gone"), "");
    append("spared", path() + '\0');
    drop("copies");
    return 0;
  }

  // Starts the program's copy of an earlier file, from a source or from none.
  bool startCopy(const File* source) const {
    if (source && source->status.st_size > kLargestCopy) {
      emptyRuntimeNote("large", path().c_str());
      errno = EFBIG;
      return false;
    }
    const int flags = O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC;
    const int to =
        NEXT(openat)(AT_FDCWD, pathOf("copies").c_str(), flags, 0700);
    ssize_t count = to < 0 ? -1 : 0;
    if (source && to >= 0) {
      const int from = NEXT(openat)(source->folder, source->name, O_RDONLY);
      while ((count = sendfile(to, from, nullptr, 1 << 30)) > 0) {
      }
      close(from);
    }
    close(to);
    append("spared", path() + '\0');
    drop("gone");
    return count == 0;
  }
};

// `open` takes the name to use and the flags, and says whether it has worked.
template <typename Open>
void guarded(int folder, const char* name, int flags, Open open) {
  const File file(folder, name, !(flags & O_NOFOLLOW));
  const bool writes = (flags & O_ACCMODE) != O_RDONLY || flags & O_TRUNC;
  if (!file.exists) {
    file.made(0, open(name, flags) && flags & O_CREAT);
  } else if (file.has("copies")) {
    open(file.pathOf("copies").c_str(), flags);
  } else if (!writes || !S_ISREG(file.status.st_mode) || !file.isEarlier()) {
    open(name, flags);
  } else if (file.has("gone")) {
    if (file.startCopy(nullptr)) {
      open(file.pathOf("copies").c_str(), flags & ~O_EXCL);
    }
  } else if (flags & O_CREAT && flags & O_EXCL) {
    errno = EEXIST;
  } else if (file.startCopy(flags & O_TRUNC ? nullptr : &file)) {
    open(file.pathOf("copies").c_str(), flags);
  }
}

int openFile(int folder, const char* name, int flags, mode_t mode) {
  int result = -1;
  guarded(folder, name, flags, [&](const char* actual, int with) {
    return (result = NEXT(openat)(folder, actual, with, mode)) >= 0;
  });
  return result;
}

// Opens a new stream, or reopens this one.
FILE* openStream(const char* name, const char* mode, FILE* stream) {
  const int flags = (mode[0] != 'r' || strchr(mode, '+') ? O_RDWR : 0) |
                    (mode[0] != 'r' ? O_CREAT : 0) |
                    (mode[0] == 'w' ? O_TRUNC : 0) |
                    (strchr(mode, 'x') ? O_EXCL : 0);
  FILE* result = nullptr;
  guarded(AT_FDCWD, name, flags, [&](const char* actual, int with) {
    std::string how = mode;
    if (flags & ~with & O_EXCL) {
      how.erase(how.find('x'), 1);
    }
    return result = stream ? NEXT(freopen)(actual, how.c_str(), stream)
                           : NEXT(fopen)(actual, how.c_str());
  });
  return result;
}

File here(const char* name) {
  return {AT_FDCWD, name, false};
}

// A program may remove old checkpoints until it lists few enough.
template <typename Read>
auto nextListed(DIR* folder, Read read) {
  auto* entry = read(folder);
  const bool isAnyGone = here((scratch() + "/spared").c_str()).exists;
  while (entry && isAnyGone &&
         File(dirfd(folder), entry->d_name, false).has("gone")) {
    entry = read(folder);
  }
  return entry;
}

__attribute__((constructor)) void start() {
  if (!scratch().empty() && !trapRenames()) {
    perror("torch_accel_ext: cannot protect your files without seccomp");
    _exit(1);
  }
}

} // namespace

// The mode is there only with some flags, but to read it does no harm.
#define MODE                                  \
  va_list rest;                               \
  va_start(rest, flags);                      \
  const mode_t mode = va_arg(rest, unsigned); \
  va_end(rest)

// Each of these has a second name, for large files. `__open_2` is `open` in a
// program that was built with _FORTIFY_SOURCE.
#define OPENERS(large)                                                   \
  int open##large(const char* name, int flags, ...) {                    \
    MODE;                                                                \
    return openFile(AT_FDCWD, name, flags, mode);                        \
  }                                                                      \
  int openat##large(int folder, const char* name, int flags, ...) {      \
    MODE;                                                                \
    return openFile(folder, name, flags, mode);                          \
  }                                                                      \
  int __open##large##_2(const char* name, int flags) {                   \
    return openFile(AT_FDCWD, name, flags, 0);                           \
  }                                                                      \
  int __openat##large##_2(int folder, const char* name, int flags) {     \
    return openFile(folder, name, flags, 0);                             \
  }                                                                      \
  int creat##large(const char* name, mode_t mode) {                      \
    return openFile(AT_FDCWD, name, O_WRONLY | O_CREAT | O_TRUNC, mode); \
  }                                                                      \
  FILE* fopen##large(const char* name, const char* mode) {               \
    return openStream(name, mode, nullptr);                              \
  }                                                                      \
  FILE* freopen##large(const char* name, const char* mode, FILE* old) {  \
    return openStream(name, mode, old);                                  \
  }                                                                      \
  int truncate##large(const char* name, off_t length) {                  \
    const int file = openFile(AT_FDCWD, name, O_WRONLY | O_CLOEXEC, 0);  \
    const int result = file < 0 ? -1 : ftruncate(file, length);          \
    return file >= 0 && close(file) ? -1 : result;                       \
  }                                                                      \
  int mkostemps##large(char* name, int suffix, int flags) {              \
    const int result = NEXT(mkostemps)(name, suffix, flags);             \
    return here(name).made(result);                                      \
  }                                                                      \
  int mkostemp##large(char* name, int flags) {                           \
    return mkostemps(name, 0, flags);                                    \
  }                                                                      \
  int mkstemps##large(char* name, int suffix) {                          \
    return mkostemps(name, suffix, 0);                                   \
  }                                                                      \
  int mkstemp##large(char* name) {                                       \
    return mkostemps(name, 0, 0);                                        \
  }

extern "C" {

void emptyRuntimeNote(const char* kind, const char* text) {
  if (!scratch().empty()) {
    append("notes", string(kind) + " " + text + "\n");
  }
}

int connect(int socket, const sockaddr* to, socklen_t length) {
  const bool isNetwork =
      to && (to->sa_family == AF_INET || to->sa_family == AF_INET6);
  if (isNetwork && here((scratch() + "/offline").c_str()).exists) {
    emptyRuntimeNote("offline", "");
    errno = ENETUNREACH;
    return -1;
  }
  return NEXT(connect)(socket, to, length);
}

OPENERS()
OPENERS(64)

dirent* readdir(DIR* folder) {
  return nextListed(folder, NEXT(readdir));
}
dirent64* readdir64(DIR* folder) {
  return nextListed(folder, NEXT(readdir64));
}

int mkdirat(int folder, const char* name, mode_t mode) {
  const File file(folder, name, false);
  if (file.has("gone")) {
    file.drop("gone");
    return 0;
  }
  return file.made(NEXT(mkdirat)(folder, name, mode));
}
int mkdir(const char* name, mode_t mode) {
  return mkdirat(AT_FDCWD, name, mode);
}
char* mkdtemp(char* name) {
  char* result = NEXT(mkdtemp)(name);
  return here(name).made(result, result);
}

int unlinkat(int folder, const char* name, int flags) {
  const File file(folder, name, false);
  // With the wrong flags the call fails by itself.
  const bool isRight = S_ISDIR(file.status.st_mode) == !!(flags & AT_REMOVEDIR);
  return isRight && file.isEarlier()
             ? file.pretendToRemove()
             : file.removed(NEXT(unlinkat)(folder, name, flags));
}
int unlink(const char* name) {
  return unlinkat(AT_FDCWD, name, 0);
}
int rmdir(const char* name) {
  return unlinkat(AT_FDCWD, name, AT_REMOVEDIR);
}
int remove(const char* name) {
  return !unlink(name) ? 0 : errno == EISDIR ? rmdir(name) : -1;
}

int symlinkat(const char* target, int folder, const char* name) {
  const File file(folder, name, false);
  return file.has("gone") ? 0
                          : file.made(NEXT(symlinkat)(target, folder, name));
}
int symlink(const char* target, const char* name) {
  return symlinkat(target, AT_FDCWD, name);
}
// A hard link to an earlier file would share its ID.
int linkat(int from, const char* old, int to, const char* name, int flags) {
  const File source(from, old, flags & AT_SYMLINK_FOLLOW);
  const File file(to, name, false);
  if (file.has("gone") || source.isEarlier()) {
    return symlinkat(source.path().c_str(), to, name);
  }
  return file.made(NEXT(linkat)(from, old, to, name, flags));
}
int link(const char* old, const char* name) {
  return linkat(AT_FDCWD, old, AT_FDCWD, name, 0);
}

int renameat2(
    int from, const char* old, int to, const char* name, unsigned flags) {
  const File source(from, old, false), file(to, name, false);
  if (source.isEarlier()) { // It stays, and the new name leads to it.
    NEXT(unlinkat)(to, file.has("made") ? name : "", 0);
    file.removed(0);
    symlinkat(source.path().c_str(), to, name);
    return source.pretendToRemove();
  }
  if (source.exists && file.isEarlier()) {
    if (!S_ISREG(source.status.st_mode)) { // It goes with the other new files.
      append("spared", file.path() + '\0');
      return 0;
    }
    const bool isSmall = source.status.st_size <= kLargestCopy;
    return file.startCopy(isSmall ? &source : nullptr) ? unlinkat(from, old, 0)
                                                       : -1;
  }
  const int result = reallyRename(from, old, to, name, flags);
  return file.made(flags & RENAME_EXCHANGE ? result : file.removed(result));
}
int renameat(int from, const char* old, int to, const char* name) {
  return renameat2(from, old, to, name, 0);
}
int rename(const char* old, const char* name) {
  return renameat2(AT_FDCWD, old, AT_FDCWD, name, 0);
}

#if __GLIBC_PREREQ(2, 33) // Until then, these were no functions of the library.
// SQLite checks that the file which it has opened is the one of that name.
int stat(const char* name, struct stat* status) {
  const File file(AT_FDCWD, name, true);
  const auto copy = file.has("copies") ? file.pathOf("copies") : "";
  return fstatat(AT_FDCWD, copy.empty() ? name : copy.c_str(), status, 0);
}
int stat64(const char* name, struct stat64* status) {
  return stat(name, reinterpret_cast<struct stat*>(status));
}
#endif

// A copy brings its source's mode and times, and the newest checkpoint is often
// found by its time.
int chmod(const char* name, mode_t mode) {
  return File(AT_FDCWD, name, true).isEarlier() ? 0 : NEXT(chmod)(name, mode);
}
int utimensat(int folder, const char* name, const timespec at[2], int flags) {
  const File file(folder, name, !(flags & AT_SYMLINK_NOFOLLOW));
  return file.isEarlier() ? 0 : NEXT(utimensat)(folder, name, at, flags);
}

} // extern "C"
