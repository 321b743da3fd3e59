package testbed

import "syscall"

// dieWithParent covers a test binary that is killed before its cleanups run.
func dieWithParent() *syscall.SysProcAttr { return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL} }
