package testbed

import (
	"fmt"
	"os"
	"os/signal"
	"slices"
	"sync"
	"syscall"
)

// An Owner is whoever a server is started for: a test, or a Scope.
type Owner interface {
	Helper()
	Fatal(args ...any)
	Fatalf(format string, args ...any)
	Cleanup(func())
	TempDir() string
}

// A Scope owns servers in a program.
type Scope struct {
	mu       sync.Mutex
	cleanups []func()
}

// Main runs a program in a scope, which is cleaned up at an interrupt too.
func Main(program func(*Scope)) {
	s := new(Scope)
	interrupted := make(chan os.Signal, 1)
	signal.Notify(interrupted, os.Interrupt, syscall.SIGTERM)
	go func() { s.Fatal(<-interrupted) }()
	s.Within(func() { program(s) })
}

// Within runs part, and then cleans up what it started.
func (s *Scope) Within(part func()) {
	s.mu.Lock()
	outer := len(s.cleanups)
	s.mu.Unlock()
	part()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unwind(outer)
}

func (s *Scope) unwind(to int) {
	for _, cleanup := range slices.Backward(s.cleanups[to:]) {
		cleanup()
	}
	s.cleanups = s.cleanups[:to]
}

// Helper does nothing.
func (*Scope) Helper() {}

// Fatal cleans up, and ends the program.
func (s *Scope) Fatal(args ...any) {
	s.mu.Lock() // for good: nothing more may start
	fmt.Fprintln(os.Stderr, args...)
	s.unwind(0)
	os.Exit(1)
}

// Fatalf is Fatal with a format.
func (s *Scope) Fatalf(format string, args ...any) { s.Fatal(fmt.Sprintf(format, args...)) }

// Cleanup adds to what runs at the end, last first.
func (s *Scope) Cleanup(cleanup func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cleanups = append(s.cleanups, cleanup)
}

// TempDir returns a new folder that goes at the end.
func (s *Scope) TempDir() string { return tempDir(s) }

func tempDir(t Owner) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "rl")
	Check(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}
