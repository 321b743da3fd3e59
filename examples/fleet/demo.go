// The demo runs three Caddy instances on one Redis, floods them as one client,
// and takes Redis away for a while. Run it with `make demo`.
package main

import (
	"flag"
	"fmt"
	"io"
	"net/http"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/caddy-redis-ratelimit/ratelimit/internal/testbed"
)

const (
	instances = 3
	perSecond = 100 // requests to each instance
)

func main() {
	binary := flag.String("caddy", "bin/caddy", "a Caddy with the plugin")
	config := flag.String("config", "examples/fleet/Caddyfile", "the config of each instance")
	phase := flag.Int("phase", 6, "seconds before, during and after the outage")
	flag.Parse()

	testbed.Main(func(s *testbed.Scope) {
		redis := testbed.StartRedis(s)
		var sites, admins []string
		for range instances {
			site, admin := testbed.FreeAddr(s), testbed.FreeAddr(s)
			cmd := exec.Command(absolute(s, *binary), "run", "--config", absolute(s, *config))
			cmd.Env = []string{"PORT=" + testbed.Port(site), "ADMIN=" + admin, "REDIS=" + redis.Addr}
			testbed.SpawnCaddy(s, cmd)
			sites, admins = append(sites, site), append(admins, admin)
		}

		fmt.Printf("One client sends %d requests a second to %d Caddy instances. Its limit is 30/s.\n\n", instances*perSecond, instances)
		fmt.Println("                                      decided by")
		fmt.Println("second  admitted  refused  failed     redis  cache  fallback")
		var before [3]int
		for second := range 3 * *phase {
			switch second {
			case *phase:
				redis.Kill()
				fmt.Println("-- Redis is stopped: each instance now keeps the limit by itself")
			case 2 * *phase:
				redis.Start()
				fmt.Println("-- Redis is back")
			}
			admitted, refused, failed := flood(sites)
			now := deciders(s, admins)
			fmt.Printf("%6d  %8d  %7d  %6d     %5d  %5d  %8d\n", second+1, admitted, refused, failed,
				now[0]-before[0], now[1]-before[1], now[2]-before[2])
			before = now
		}
		fmt.Println("\nA full bucket holds 30 more, at the start and when Redis returns empty.")
		fmt.Println("\"cache\" is a refusal that an instance remembered, without asking Redis.")
	})
}

func absolute(s *testbed.Scope, name string) string {
	path, err := filepath.Abs(name)
	testbed.Check(s, err)
	return path
}

// flood sends one second of requests.
func flood(sites []string) (admitted, refused, failed int) {
	client, started := http.Client{Timeout: time.Second}, time.Now()
	for i := range instances * perSecond {
		time.Sleep(time.Until(started.Add(time.Duration(i) * time.Second / (instances * perSecond))))
		status := 0
		if response, err := client.Get("http://" + sites[i%len(sites)]); err == nil {
			_, _ = io.Copy(io.Discard, response.Body)
			_ = response.Body.Close()
			status = response.StatusCode
		}
		switch status {
		case http.StatusOK:
			admitted++
		case http.StatusTooManyRequests:
			refused++
		default:
			failed++
		}
	}
	return admitted, refused, failed
}

// deciders returns the fleet's decisions so far by Redis, the cache and the fallback.
func deciders(s *testbed.Scope, admins []string) (counts [3]int) {
	for _, admin := range admins {
		series := testbed.Scrape(s, admin, "caddy_rate_limit_decisions_total")
		for i, source := range []string{"redis", "cache", "fallback"} {
			counts[i] += series.Sum(`source="` + source + `"`)
		}
	}
	return counts
}
