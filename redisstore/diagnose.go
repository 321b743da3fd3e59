package redisstore

import (
	"errors"
	"io"
	"strings"
	"syscall"
)

// A Problem is an error, put for an operator. It never holds the password.
type Problem struct {
	Cause string
	Fix   string // empty unless a setting is to blame
}

const maxCause = 300

// fixes is searched in order. It goes by text because Redis 6 and ACLs wrap an
// error from inside a script in another.
var fixes = []struct {
	signs []string
	fix   string
}{
	{[]string{"sentinels specified in configuration are unreachable: redis: nil"},
		"the sentinels do not know this master: check the name after sentinel"},
	{[]string{"sentinels specified in configuration are unreachable: NOAUTH", "sentinels specified in configuration are unreachable: WRONGPASS"},
		"set sentinel_password, and sentinel_username if there is one, to what the sentinels expect"},
	{[]string{"NOAUTH"}, "set password, and username if there is one"},
	{[]string{"WRONGPASS", "invalid password"}, "check password and username"},
	{[]string{"without any password configured"}, "this server has no password: remove password"},
	{[]string{"NOPERM", "no permissions", "can't run this command", "can't access", "ACL failure"},
		"give the user the ACL rights that docs/redis.md lists, on the keys that start with prefix"},
	{[]string{"MOVED ", "SELECT is not allowed in cluster mode"}, "this is a Redis Cluster: add cluster"},
	{[]string{"DB index is out of range"}, "use a database number that the server has"},
	{[]string{"unknown command 'evalsha'", "unknown command `evalsha`"},
		"this server runs no scripts: if it is a sentinel, add sentinel <master name>"},
	{[]string{"READONLY", "MASTERDOWN"}, "this is a replica: unless a failover is under way, use the primary's address, or sentinel"},
	{[]string{"OOM "}, "raise the server's maxmemory"},
	{[]string{"unknown authority"}, "set ca in tls to the certificate that signed the server's"},
	{[]string{"certificate is valid for", "cannot validate certificate for", "certificate is not valid for"},
		"set server_name in tls to a name in the server's certificate"},
	{[]string{"tls: certificate required", "tls: bad certificate", "tls: unknown certificate authority"},
		"set client_cert in tls to a certificate that the server trusts"},
}

// diagnose names the cause of err. A node that has answered before has settled
// whether it speaks TLS.
func (c *connector) diagnose(err error, answered bool) Problem {
	problem := Problem{Cause: c.describe(err)}
	for _, known := range fixes {
		for _, sign := range known.signs {
			if strings.Contains(err.Error(), sign) {
				problem.Fix = known.fix
				return problem
			}
		}
	}
	hungUp := errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
	switch {
	case answered:
	case errors.Is(err, errHandshake):
		problem.Fix = "if this port does not speak TLS, use redis:// and remove tls"
	case hungUp && c.opts.TLS == nil:
		problem.Fix = "if this port speaks only TLS, use rediss://"
	case hungUp:
		problem.Fix = "if the server wants a client certificate, set client_cert in tls"
	}
	return problem
}

// diagnoseSlotMap has a fix only for what no node's own health would show.
func (c *connector) diagnoseSlotMap(err error) Problem {
	problem := Problem{Cause: c.describe(err)}
	switch text := err.Error(); {
	case strings.Contains(text, "NOPERM"):
		problem.Fix = "give the user +cluster|slots, or a failover goes unnoticed"
	case strings.Contains(text, "cluster support disabled"), strings.Contains(text, "unknown command"), strings.Contains(text, "not allowed"):
		problem.Fix = "this server is not a Redis Cluster: remove cluster"
	}
	return problem
}

// describe blanks the password, which a server can echo, and cuts garbage short.
func (c *connector) describe(err error) string {
	text := err.Error()
	if password := c.password.Load(); password != nil && *password != "" {
		text = strings.ReplaceAll(text, *password, "<password>")
	}
	if len(text) > maxCause {
		text = text[:maxCause] + "..."
	}
	return text
}
