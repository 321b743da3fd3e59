package caddytest

import (
	"bytes"
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddy-redis-ratelimit/ratelimit/internal/testbed"
)

var update = flag.Bool("update", false, "rewrite what the golden files expect")

const divider = "----------\n"

// caddysOwnWords is what Caddy puts before the plugin's error.
var caddysOwnWords = regexp.MustCompile(`^.*(tokens for 'rate_limit(_usage|_service)?'|provision (http\.handlers\.)?rate_limit(_usage|_service)?|decoding module config: (http\.handlers\.)?rate_limit): `)

// validate runs `caddy validate`, and returns the plugin's warnings and its error.
func validate(t *testing.T, config string) (messages string, ok bool) {
	t.Helper()
	name := "Caddyfile"
	if json.Valid([]byte(config)) {
		name = "caddy.json"
	} else if _, err := adapt(config); err != nil { // the command would end here, and is slow to start
		return "error: " + caddysOwnWords.ReplaceAllString(err.Error(), "") + "\n", false
	}
	cmd := caddyCommand(t, "validate", "--config", name)
	check(t, os.WriteFile(filepath.Join(cmd.Dir, name), []byte(config), 0o600))
	output, err := cmd.CombinedOutput()
	for raw := range bytes.Lines(output) {
		var line struct{ Level, Logger, Msg string }
		_ = json.Unmarshal(raw, &line) // the verdict is not JSON
		if line.Level == "error" || line.Level == "warn" && line.Logger == "rate_limit" {
			messages += line.Level + ": " + caddysOwnWords.ReplaceAllString(line.Msg, "") + "\n"
		}
	}
	if err != nil && messages == "" {
		t.Fatalf("%v: %s", err, output)
	}
	return messages, err == nil
}

// pluginJSON returns the app and the handlers of this plugin in a Caddyfile, one to a line.
func pluginJSON(t *testing.T, caddyfile string) string {
	t.Helper()
	adapted, err := adapt(caddyfile)
	check(t, err)
	var config caddy.Config
	check(t, json.Unmarshal(adapted, &config))
	var lines bytes.Buffer
	if app := config.AppsRaw["rate_limit"]; app != nil {
		fmt.Fprintf(&lines, "app: %s\n", app)
	}
	for _, at := range regexp.MustCompile(`\{[^{]*("distributed":\{\},)?"handler":"rate_limit"`).FindAllIndex(adapted, -1) {
		var handler json.RawMessage
		check(t, json.NewDecoder(bytes.NewReader(adapted[at[0]:])).Decode(&handler))
		fmt.Fprintf(&lines, "handler: %s\n", handler)
	}
	return lines.String()
}

func goldenFiles(t testing.TB, folder string) []string {
	t.Helper()
	files, err := filepath.Glob("testdata/" + folder + "/*.golden")
	if err != nil || len(files) == 0 {
		t.Fatalf("no golden files: %v", err)
	}
	return files
}

// A golden file is a config, a divider, and what Caddy makes of the config.
func TestGoldenConfigs(t *testing.T) {
	t.Parallel()
	for _, file := range goldenFiles(t, "*") {
		t.Run(file, func(t *testing.T) {
			t.Parallel()
			config, want, _ := strings.Cut(readFile(t, file), divider)
			got, ok := validate(t, config)
			if ok == strings.Contains(file, "refused/") {
				t.Fatalf("loads: %v\n%s", ok, got)
			}
			if strings.Contains(file, "adapted/") {
				got += pluginJSON(t, config)
			}
			if *update {
				check(t, os.WriteFile(file, []byte(config+divider+got), 0o600))
			} else if got != want {
				t.Errorf("got:\n%swant:\n%s", got, want)
			}
		})
	}
}

func TestARefusedReloadLeavesTheRunningConfig(t *testing.T) {
	t.Parallel()
	f := onRedis(testbed.StartRedis(t).Addr).startFleet(t, 1, site("rate_limit api 1000/100d"))
	c := f[0]
	c.app = nil // each config has its own
	left := 1000
	for _, file := range goldenFiles(t, "refused") {
		config, _, _ := strings.Cut(readFile(t, file), divider)
		if _, err := adapt(config); err != nil && !json.Valid([]byte(config)) {
			continue // it never reaches the process
		}
		c.tryReload(config).expect(400)
		left--
		c.get("/").expect(200).expectRemaining("api", left)
	}
	if left > 980 {
		t.Errorf("only %d configs were tried", 1000-left)
	}
	c.api("GET", "/rate_limit/status", "").expect(200).expectBody(fmt.Sprintf(`"sources":{"cache":0,"fallback":0,"memory":0,"redis":%d}`, 1000-left))
}

func TestConfigsAsPeopleTypeThem(t *testing.T) {
	t.Setenv("LIMIT", "100/m")
	const clean = ":8080 {\n\trate_limit api 100/m {\n\t\tburst 20\n\t\tban 15m\n\t\tipv6_prefix 56\n\t\tcount_status 401 403\n\t}\n}\n"
	changed := func(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(clean) }
	for name, typed := range map[string]string{
		"CRLF":             changed("\n", "\r\n"),
		"byte-order mark":  "\ufeff" + clean,
		"tabs and spaces":  changed(" ", " \t ", "\n", "  \n\n"),
		"quotes":           changed("api", `"api"`, "100/m", `"100/m"`, "20", `"20"`, "15m", "`15m`", "401 403", `"401 403"`),
		"environment":      changed("100/m", "{$LIMIT}", "20", "{$UNSET:20}"),
		"snippet":          "(limit) {\n" + changed(":8080 {\n", "", "api 100/m", "{args[0]} {args[1]}") + ":8080 {\nimport limit api 100/m\n}",
		"spaced rate":      changed("100/m", "100 / m"),
		"rate in words":    changed("100/m", "100 per minute", "15m", "15 Minutes"),
		"rate in a block":  changed(" 100/m {", " {\nrate 100 / min"),
		"nginx's":          changed("100/m", "100r/m burst=20", "burst 20", ""),
		"equals and colon": changed("burst 20", "burst=20", "ban 15m", "ban = 15m", "ipv6_prefix", "ipv6_prefix:"),
		"case and hyphens": changed("burst", "Burst", "ipv6_prefix 56", "IPv6-Prefix /56"),
		"commas":           changed("401 403", "401, 403"),
		"comments":         changed("20", "20 # at once"),
		"block form":       changed("api 100/m {", "{\nzone api {\nkey {client_ip}\nrate 100/m", "403\n", "403\n}\n"),
	} {
		if got, want := pluginJSON(t, typed), pluginJSON(t, clean); got != want || want == "" {
			t.Errorf("%s: got %swant %s", name, got, want)
		}
	}
}

func TestQuotasAsPeopleTypeThem(t *testing.T) {
	site := func(lines string) string { return ":8080 {\nrate_limit api {\n" + lines + "\n}\n}" }
	want := pluginJSON(t, site("quota 1000000/month America/New_York"))
	for _, typed := range []string{
		"Quota 1_000_000 / Month america/new_york", "quota 1000000 per month AMERICA/NEW_YORK\r", `quota "1000000/mo" "America/New_York"`,
		"quota 1000000/1month\ntime-zone america/new_york", "time_zone America/New_York\nquota 1000000 requests/months",
	} {
		if got := pluginJSON(t, site(typed)); got != want || !strings.Contains(got, `"quota":"1000000/month","time_zone":"America/New_York"`) {
			t.Errorf("%s: got %swant %s", typed, got, want)
		}
	}
}
