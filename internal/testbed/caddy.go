package testbed

import (
	"io"
	"net/http"
	"os"
	"os/exec"
	"strconv"
	"strings"
)

// SpawnCaddy starts a `caddy run`, with its data in the command's folder, and waits until it serves.
func SpawnCaddy(t Owner, cmd *exec.Cmd) *Process {
	t.Helper()
	if cmd.Dir == "" {
		cmd.Dir = t.TempDir()
	}
	cmd.Env = append(append(os.Environ(), cmd.Env...), "XDG_CONFIG_HOME="+cmd.Dir, "XDG_DATA_HOME="+cmd.Dir)
	p := Spawn(t, cmd)
	Eventually(t, "Caddy serves", func() bool {
		if p.Exited() {
			t.Fatalf("Caddy exited:\n%s", p.Output())
		}
		return strings.Contains(p.Output(), "serving initial configuration")
	})
	return p
}

// Series are lines of Prometheus's text format.
type Series []string

// Scrape returns the series whose names start with prefix, from a Caddy's admin
// endpoint. There must be some.
func Scrape(t Owner, admin, prefix string) (series Series) {
	t.Helper()
	// A reload closes the admin endpoint's connections, even new ones for a moment.
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	var body []byte
	Eventually(t, "the metrics are read", func() bool {
		response, err := client.Get("http://" + admin + "/metrics")
		if err == nil {
			defer response.Body.Close()
			body, err = io.ReadAll(response.Body)
		}
		return err == nil
	})
	for line := range strings.SplitSeq(string(body), "\n") {
		if strings.HasPrefix(line, prefix) {
			series = append(series, line)
		}
	}
	if len(series) == 0 {
		t.Fatalf("no metric %s", prefix)
	}
	return series
}

// Sum adds up the series that have all these labels, such as `zone="api"`.
func (s Series) Sum(labels ...string) (sum int) {
	for _, line := range s {
		matches := true
		for _, label := range labels {
			matches = matches && strings.Contains(line, label)
		}
		if value, _ := strconv.ParseFloat(line[strings.LastIndexByte(line, ' ')+1:], 64); matches {
			sum += int(value)
		}
	}
	return sum
}
