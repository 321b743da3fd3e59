package testbed

import (
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// StartTwemproxy returns the address of a proxy that sends each script to the
// server of its first key. option is a line of its config.
func StartTwemproxy(t Owner, servers int, option string) string {
	t.Helper()
	addr := FreeAddr(t)
	config := "limits:\n  listen: " + addr + "\n  redis: true\n  hash: murmur\n  distribution: modula\n  " + option + "\n  servers:\n"
	lines := []string{config}
	for range servers {
		lines = append(lines, "   - "+StartRedis(t).Addr+":1\n")
	}
	file := filepath.Join(t.TempDir(), "nutcracker.yml")
	Check(t, os.WriteFile(file, []byte(strings.Join(lines, "")), 0o600))
	// Debian's build logs to a folder that exists only if the package is installed.
	p := Spawn(t, exec.Command("nutcracker", "-c", file, "-o", "/dev/stderr", "-a", "127.0.0.1", "-s", Port(FreeAddr(t))))
	Eventually(t, "twemproxy listens", func() bool {
		if p.Exited() {
			t.Fatalf("twemproxy exited:\n%s", p.Output())
		}
		conn, err := net.Dial("tcp", addr)
		return err == nil && conn.Close() == nil
	})
	return addr
}
