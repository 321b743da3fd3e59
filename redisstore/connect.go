package redisstore

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/maintnotifications"
)

// Connections are renewed within the hour, so that a rotated token gets used.
const (
	connLifetime = 45 * time.Minute
	connJitter   = 5 * time.Minute
)

var (
	// errBadURL does not quote the URL, which may hold a password.
	errBadURL = errors.New("the URL is malformed: write host:port, redis://[user:password@]host[:port][/db], " +
		"rediss://... for TLS, or unix:///path; percent-encode a password in it, or set password instead")
	errHandshake = errors.New("TLS handshake")
)

// A connector makes go-redis clients from checked options.
type connector struct {
	opts  Options
	url   *redis.Options
	addrs []string
	// password is the last one sent, kept to blank it out of errors.
	password atomic.Pointer[string]
}

func newConnector(opts Options) (*connector, error) {
	defaultPort := "6379"
	if opts.SentinelMaster != "" {
		defaultPort = "26379"
	}
	parsed, err := parseURL(opts.URL, defaultPort)
	if err != nil {
		return nil, err
	}
	switch several := opts.Cluster || opts.SentinelMaster != ""; {
	case strings.ContainsAny(opts.Prefix, "{}"):
		return nil, fmt.Errorf("the prefix %q has a brace, which Redis Cluster reads as a hash tag: leave it out", opts.Prefix)
	case opts.Timeout < time.Millisecond || opts.Timeout > time.Minute:
		return nil, fmt.Errorf("a timeout of %v is not between 1ms and 1m: write one such as \"100ms\"", opts.Timeout)
	case opts.Cluster && opts.SentinelMaster != "":
		return nil, errors.New("cluster and sentinel cannot work together: keep the one that your Redis runs")
	case opts.Cluster && parsed.DB != 0:
		return nil, errors.New("a cluster has only database 0: take the number out of the URL, and use prefix to keep keys apart")
	case parsed.Network == "unix" && (several || opts.TLS != nil):
		return nil, errors.New("cluster, sentinel and tls need a host:port, not a Unix socket")
	case len(opts.MoreAddrs) > 0 && !several:
		return nil, errors.New("more addresses need cluster or sentinel")
	}
	c := &connector{opts: opts, url: parsed, addrs: []string{parsed.Addr}}
	for i, addr := range opts.MoreAddrs {
		more, err := parseURL(addr, defaultPort)
		if err != nil || more.Network != "tcp" {
			return nil, fmt.Errorf("further address %d is malformed: write host:port", i+1)
		}
		c.addrs = append(c.addrs, more.Addr)
	}
	if opts.TLS == nil && parsed.TLSConfig != nil {
		c.opts.TLS = parsed.TLSConfig
		c.opts.TLS.ServerName = "" // chosen for each node
	}
	return c, nil
}

func parseURL(text, defaultPort string) (*redis.Options, error) {
	text = strings.TrimSpace(text)
	if strings.HasPrefix(text, "/") {
		text = "unix://" + text
	} else if socket, ok := strings.CutPrefix(text, "unix//"); ok { // as Caddy writes it
		text = "unix:///" + socket
	} else if !strings.Contains(text, "://") {
		text = "redis://" + text
	}
	u, err := url.Parse(text)
	if err != nil || u.Fragment != "" {
		return nil, errBadURL
	}
	if u.Scheme != "unix" {
		port := cmp.Or(u.Port(), defaultPort)
		if _, err := strconv.ParseUint(port, 10, 16); err != nil || u.Host == "" || strings.Contains(u.Host, ",") {
			return nil, errBadURL
		}
		u.Host = net.JoinHostPort(u.Hostname(), port)
	}
	parsed, err := redis.ParseURL(u.String())
	if err != nil || parsed.DB < 0 {
		return nil, errBadURL
	}
	return parsed, nil
}

// name is what logs and metrics call the only node.
func (c *connector) name() string {
	if c.opts.SentinelMaster != "" {
		return "sentinel:" + c.opts.SentinelMaster
	}
	return c.addrs[0]
}

// connect returns a client that never retries: go-redis would send a script
// again after its reply was lost. Its socket timeouts are well above the time
// that a request waits, or a cold connection would never finish its handshake.
func (c *connector) connect(addr string) *redis.Client {
	ioTimeout := max(500*time.Millisecond, 4*c.opts.Timeout)
	opts := &redis.UniversalOptions{
		Addrs:                    []string{addr},
		DB:                       c.url.DB,
		Dialer:                   c.dial,
		CredentialsProvider:      c.credentials,
		AuthEmptyPassword:        true, // or a username alone would be ignored
		MaxRetries:               -1,
		ContextTimeoutEnabled:    true,
		DialerRetries:            1,
		DialTimeout:              2 * ioTimeout,
		ReadTimeout:              ioTimeout,
		WriteTimeout:             ioTimeout,
		PoolSize:                 maxStumbles + 1, // the pool fails fast after this many failed dials
		PipelinePoolSize:         -1,
		ConnMaxLifetime:          connLifetime,
		ConnMaxLifetimeJitter:    connJitter,
		DisableIdentity:          true,
		MaintNotificationsConfig: &maintnotifications.Config{Mode: maintnotifications.ModeDisabled},
	}
	if c.opts.SentinelMaster == "" {
		return redis.NewClient(opts.Simple())
	}
	opts.Addrs, opts.MasterName = c.addrs, c.opts.SentinelMaster
	if c.opts.SentinelCredentials != nil {
		opts.SentinelUsername, opts.SentinelPassword = c.opts.SentinelCredentials()
	}
	return redis.NewFailoverClient(opts.Failover())
}

func (c *connector) credentials() (username, password string) {
	if c.opts.Credentials != nil {
		username, password = c.opts.Credentials()
	}
	password = cmp.Or(password, c.url.Password)
	c.password.Store(&password)
	return cmp.Or(username, c.url.Username), password
}

func (c *connector) dial(ctx context.Context, _, addr string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, c.url.Network, addr)
	if err != nil || c.opts.TLS == nil {
		return conn, err
	}
	config := c.opts.TLS.Clone()
	config.ServerName = cmp.Or(config.ServerName, c.serverName(addr))
	secure := tls.Client(conn, config)
	if err := secure.HandshakeContext(ctx); err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("%w: %w", errHandshake, err)
	}
	return secure, nil
}

// serverName is the node's own host, except that a node announced by its IP
// address is checked against the URL's name, which is what clouds certify.
func (c *connector) serverName(addr string) string {
	host, _, _ := net.SplitHostPort(addr)
	named, _, _ := net.SplitHostPort(c.addrs[0])
	if isIP(host) && !isIP(named) {
		return named
	}
	return host
}

func isIP(host string) bool {
	_, err := netip.ParseAddr(host)
	return err == nil
}
