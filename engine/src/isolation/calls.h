// Lists what each system call with an outside effect does, and where its subject is among its arguments.
#pragma once

#include <sys/syscall.h>

#include "isolation/listener.h"

namespace firstfault::isolation {

// Describes one system call.
struct CallKind {
  int number;
  Action action;
  int subject = 0;
  bool has_folder = false;
};

// Calls that are newer than some C libraries have one number on every processor.
inline constexpr int kPidfdSendSignal = 424, kIoUringSetup = 425, kIoUringEnter = 426, kClone3 = 435, kOpenat2 = 437,
                     kPidfdGetfd = 438, kFaccessat2 = 439, kFchmodat2 = 452, kSetxattrat = 463, kRemovexattrat = 466;

inline constexpr auto kCallKinds = std::to_array<CallKind>({
#if defined(__x86_64__)
    {SYS_open, Action::open},
    {SYS_creat, Action::create},
    {SYS_stat, Action::stat},
    {SYS_lstat, Action::stat},
    {SYS_access, Action::access},
    {SYS_mkdir, Action::make_folder},
    {SYS_unlink, Action::remove},
    {SYS_rmdir, Action::remove},
    {SYS_rename, Action::rename},
    {SYS_link, Action::link},
    {SYS_symlink, Action::make_special, 1},
    {SYS_mknod, Action::make_special},
    {SYS_chmod, Action::set_attribute},
    {SYS_chown, Action::set_attribute},
    {SYS_lchown, Action::set_attribute},
    {SYS_utime, Action::set_attribute},
    {SYS_utimes, Action::set_attribute},
    {SYS_futimesat, Action::set_attribute, 1, true},
    {SYS_fork, Action::start_process},
    {SYS_vfork, Action::start_process},
#endif
#if defined(__x86_64__) || defined(__aarch64__)
    {SYS_openat, Action::open, 1, true},
    {SYS_newfstatat, Action::stat, 1, true},
    {SYS_statx, Action::statx, 1, true},
    {SYS_faccessat, Action::access, 1, true},
    {kFaccessat2, Action::access, 1, true},
    {SYS_mkdirat, Action::make_folder, 1, true},
    {SYS_unlinkat, Action::remove, 1, true},
    {SYS_renameat, Action::rename, 1, true},
    {SYS_renameat2, Action::rename, 1, true},
    {SYS_linkat, Action::link, 1, true},
    {SYS_truncate, Action::truncate},
    {SYS_symlinkat, Action::make_special, 2, true},
    {SYS_mknodat, Action::make_special, 1, true},
    {SYS_fchmodat, Action::set_attribute, 1, true},
    {kFchmodat2, Action::set_attribute, 1, true},
    {SYS_fchownat, Action::set_attribute, 1, true},
    {SYS_utimensat, Action::set_attribute, 1, true},
    {SYS_setxattr, Action::set_attribute},
    {SYS_lsetxattr, Action::set_attribute},
    {SYS_removexattr, Action::set_attribute},
    {SYS_lremovexattr, Action::set_attribute},
    {SYS_fstat, Action::stat_open},
    {SYS_write, Action::write},
    {SYS_pwrite64, Action::write},
    {SYS_writev, Action::write_vectors},
    {SYS_pwritev, Action::write_vectors},
    {SYS_pwritev2, Action::write_vectors},
    {SYS_ftruncate, Action::resize},
    {SYS_fallocate, Action::resize},
    {SYS_sendfile, Action::transfer},
    {SYS_vmsplice, Action::transfer},
    {SYS_tee, Action::transfer, 1},
    {SYS_splice, Action::transfer, 2},
    {SYS_copy_file_range, Action::transfer, 2},
    {SYS_sendmmsg, Action::transfer},
    {SYS_shutdown, Action::transfer},
    {SYS_sendto, Action::send},
    {SYS_sendmsg, Action::send_message},
    {SYS_read, Action::read},
    {SYS_readv, Action::read},
    {SYS_lseek, Action::read},
    {SYS_recvfrom, Action::read},
    {SYS_recvmsg, Action::read},
    {SYS_recvmmsg, Action::read},
    {SYS_accept, Action::read},
    {SYS_accept4, Action::read},
    {SYS_fsync, Action::sync},
    {SYS_fdatasync, Action::sync},
    {SYS_flock, Action::lock},
    {SYS_fcntl, Action::control},
    {SYS_mmap, Action::map, 4},
    {SYS_fchmod, Action::set_open_attribute},
    {SYS_fchown, Action::set_open_attribute},
    {SYS_fsetxattr, Action::set_open_attribute},
    {SYS_fremovexattr, Action::set_open_attribute},
    {SYS_kill, Action::signal},
    {SYS_rt_sigqueueinfo, Action::signal},
    {SYS_tkill, Action::signal_thread},
    {SYS_tgkill, Action::signal_thread},
    {SYS_rt_tgsigqueueinfo, Action::signal_thread},
    {SYS_connect, Action::connect},
    {SYS_bind, Action::connect},
    {SYS_clone, Action::start_process},
    {kClone3, Action::start_process},
    {SYS_execve, Action::start_process},
    {SYS_execveat, Action::start_process},
    {kOpenat2, Action::unsupported},
    {kIoUringSetup, Action::unsupported},
    {kPidfdSendSignal, Action::unsupported},
    {kSetxattrat, Action::unsupported},
    {kRemovexattrat, Action::unsupported},
    {kIoUringEnter, Action::forbidden},
    {kPidfdGetfd, Action::forbidden},
    {SYS_io_submit, Action::forbidden},
    {SYS_ptrace, Action::forbidden},
    {SYS_process_vm_writev, Action::forbidden},
    {SYS_shmget, Action::forbidden},
    {SYS_shmat, Action::forbidden},
    {SYS_shmctl, Action::forbidden},
    {SYS_msgsnd, Action::forbidden},
    {SYS_msgrcv, Action::forbidden},
    {SYS_msgctl, Action::forbidden},
    {SYS_semop, Action::forbidden},
    {SYS_semtimedop, Action::forbidden},
    {SYS_semctl, Action::forbidden},
    {SYS_mq_open, Action::forbidden},
    {SYS_mq_unlink, Action::forbidden},
    {SYS_mq_timedsend, Action::forbidden},
    {SYS_mq_timedreceive, Action::forbidden},
#endif
    {-1, Action::forbidden},
});

}  // namespace firstfault::isolation
