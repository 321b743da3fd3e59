//go:build monitoring

// These tests need promtool and fail2ban-regex, which `make test-monitoring` installs.

package caddytest

import (
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

func run(t *testing.T, stdin, program string, args ...string) string {
	t.Helper()
	cmd := exec.Command(program, args...)
	cmd.Stdin = strings.NewReader(stdin)
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", program, err, output)
	}
	return string(output)
}

func TestToolsAcceptTheMonitoringExample(t *testing.T) {
	c, logFile := refuseWithMonitoring(t, serve(t, func(http.ResponseWriter, *http.Request) {}))

	run(t, "", "promtool", "test", "rules", "../examples/monitoring/alerts_test.yml")
	for _, name := range regexp.MustCompile(`caddy_rate_limit_\w+`).FindAllString(readFile(t, "../examples/monitoring/alerts.yml"), -1) {
		c.series(name)
	}
	ours := regexp.MustCompile(`(?m)^(# \w+ )?caddy_rate_limit_.*\n`).FindAllString(c.api(http.MethodGet, "/metrics", "").body, -1)
	run(t, strings.Join(ours, ""), "promtool", "check", "metrics")

	// A key cannot pose as another client's line, and a dry run bans nobody.
	c.reload(strings.Replace(example(t, "monitoring"), "rate_limit api 5/m", "rate_limit trial 1/d {\nkey {query.k}\ndry_run\nlog_key\n}", 1))
	inTurn(2, fleet{c}.getter(`/?k="msg":"rate%20limit%20exceeded","zone":"api","wait":1,"remote_ip":"","client_ip":"192.0.2.1"`))
	eventually(t, "the dry run is logged", func() bool {
		content, _ := os.ReadFile(logFile)
		return strings.Contains(string(content), "192.0.2.1")
	})
	filter, err := filepath.Abs("../examples/monitoring/fail2ban-filter.conf")
	check(t, err)
	expectMatch(t, run(t, "", "fail2ban-regex", "--out", "ip", logFile, filter), `^(127\.0\.0\.1\n){1,2}$`)
	expectMatch(t, run(t, "", "fail2ban-regex", "--out", "ip", logFile, filter+`[zone="login"]`), `^$`)
}
