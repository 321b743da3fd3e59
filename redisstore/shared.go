package redisstore

import (
	"errors"
	"fmt"
	"strconv"

	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// sharedID is the hash tag of the keys that belong to no one client. It is part of the stored format.
var sharedID, _ = tokenbucket.ParseID("fleet-of-caddies")

// A command is a script on shared keys. It travels as a call with one op, which only routes it.
type command struct {
	script      script
	names, args []string
	reply       []string
}

// RunShared runs a script on keys that all the store's users share, and returns its
// reply. The key with a name is <prefix>~<name>, with one hash tag for all.
//
// The script takes the same way as any op, within the same timeout, so it must be quick.
// Before args, it gets this machine's time and a deadline, in microseconds.
// It must return a list of strings that starts with its own time. Past the deadline, it must
// do nothing, and return only that time.
//
// An error wraps [tokenbucket.ErrFateUnknown] if the script may have run.
func (s *Store) RunShared(source string, names []string, args ...string) ([]string, error) {
	s.Start()
	ended := make(outcome, 2)
	cmd, c := &command{script: newScript(source), names: names, args: args}, newCall(ended)
	c.add(&tokenbucket.Op{Kind: tokenbucket.Peek, Key: tokenbucket.Key{ID: sharedID}}, 0)
	c.command, c.alone = cmd, true
	s.route(c, (*node).submit)
	switch report := <-ended; report.Fate {
	case tokenbucket.Answered:
		return cmd.reply, nil
	case tokenbucket.NotSent:
		return nil, report.Cause
	default:
		return nil, fmt.Errorf("%w: %w", tokenbucket.ErrFateUnknown, report.Cause)
	}
}

// ErrRefused says that Redis turned a script on shared keys down, for a reason that says nothing of its health.
var ErrRefused = errors.New("the script was refused")

// An outcome is the receiver of a command. It needs room for an Overdue and a Receive.
type outcome chan tokenbucket.Report

func (o outcome) Receive(_ int, report tokenbucket.Report) { o <- report }
func (o outcome) Overdue(_ int, cause error)               { o <- tokenbucket.Report{Cause: cause} }

// appendCommandCall appends the call's command, in place of a run of the store's own script.
func (s *Store) appendCommandCall(b []byte, c *call, deadline int64) []byte {
	words := []string{"evalsha", c.command.script.digest, strconv.Itoa(len(c.command.names))}
	if c.withSource {
		words[0], words[1] = "eval", c.command.script.source
	}
	for _, name := range c.command.names {
		words = append(words, s.prefix+"~"+name+":{"+sharedID.String()+"}")
	}
	words = append(words, strconv.FormatInt(s.now().UnixMicro(), 10), strconv.FormatInt(deadline, 10))
	return appendCommand(b, append(words, c.command.args...)...)
}

// read takes the command's reply, as readResults takes a run's.
func (c *command) read(r reply) (clock int64, err error) {
	if len(r.items) == 0 {
		return 0, errGarbled
	}
	clock, err = strconv.ParseInt(r.items[0].text, 10, 64)
	switch {
	case err != nil || clock <= 0 || clock >= 1<<53:
		return 0, errGarbled
	case len(r.items) == 1:
		return clock, errExpired
	}
	for _, item := range r.items[1:] {
		c.reply = append(c.reply, item.text)
	}
	return clock, nil
}

// concernsOnlyCommand reports whether err is no reason to try again, or to doubt the node: a
// right that the command lacks, a key of the wrong type, or keys that are on two nodes just now.
func concernsOnlyCommand(err error) bool {
	return !errors.Is(err, errExpired) && !hasCode(err, "NOSCRIPT", "MOVED", "ASK") && !saysUnfit(err)
}
