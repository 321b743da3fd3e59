// Package keys turns a zone's key, text with placeholders, into the IDs of the
// buckets that a request is charged to.
package keys

import (
	"encoding/binary"
	"errors"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"github.com/caddy-redis-ratelimit/ratelimit/tokenbucket"
)

// MaxBuckets is the most buckets that one request can have in one zone.
const MaxBuckets = 4

// errTooManyValues says that a request repeats parts of its key too often.
var errTooManyValues = errors.New("the request has too many different values for the key")

// A Template is a parsed key.
type Template struct {
	// texts[i] comes before placeholders[i], and the last one after them all.
	texts        []string
	placeholders []*Placeholder
	ipv4Bits     int
	ipv6Bits     int
	advisor      *Advisor
}

// Parse reads a key. Addresses in it are cut to the given prefix lengths.
func Parse(key string, ipv4Bits, ipv6Bits int, advisor *Advisor) (*Template, error) {
	texts, names, err := split(key)
	if err != nil {
		return nil, err
	}
	t := &Template{texts: texts, ipv4Bits: ipv4Bits, ipv6Bits: ipv6Bits, advisor: advisor}
	for _, name := range names {
		t.placeholders = append(t.placeholders, newPlaceholder(name, advisor))
	}
	return t, nil
}

// Fixed reports whether all requests have the same key.
func (t *Template) Fixed() bool {
	return !slices.ContainsFunc(t.placeholders, func(p *Placeholder) bool {
		return !strings.HasPrefix(p.Name, "env.") && !strings.HasPrefix(p.Name, "system.") && !strings.HasPrefix(p.Name, "file.")
	})
}

// Prefixes returns the lengths to which addresses are cut.
func (t *Template) Prefixes() (ipv4Bits, ipv6Bits int) { return t.ipv4Bits, t.ipv6Bits }

// A value is what one placeholder stands for.
type value struct {
	tag     tag
	text    string
	network netip.Prefix
}

// A tag keeps values of different sorts apart in the digest, so that nothing a
// client sends equals a stand-in. Tags are part of the stored format.
type tag byte

const (
	tagText    tag = 't'
	tagAddress tag = 'a'
	tagStandIn tag = 's' // the client's address, for a value that is missing
)

// AppendIDs appends the ID of each bucket that r has under this key: one, unless
// it repeats a header, query parameter or cookie with another value.
func (t *Template) AppendIDs(ids []tokenbucket.ID, r *http.Request) ([]tokenbucket.ID, error) {
	var room [MaxBuckets * 2]value
	rows, count, err := t.resolve(r, room[:0])
	if err != nil {
		return ids, err
	}
	for row := range count {
		ids = append(ids, t.digest(t.row(rows, row)))
	}
	return ids, nil
}

func (t *Template) row(rows []value, i int) []value {
	width := len(t.placeholders)
	return rows[i*width : (i+1)*width]
}

// resolve appends to rows each combination of values, one to a placeholder, and
// returns how many combinations there are.
func (t *Template) resolve(r *http.Request, rows []value) ([]value, int, error) {
	width, count := len(t.placeholders), 1
	for range width {
		rows = append(rows, value{})
	}
	for column, p := range t.placeholders {
		var room [MaxBuckets + 1]value
		choices := t.choices(r, p, room[:0])
		if count*len(choices) > MaxBuckets {
			return nil, 0, errTooManyValues
		}
		for range choices[1:] {
			rows = append(rows, rows[:count*width]...)
		}
		for row := range count * len(choices) {
			rows[row*width+column] = choices[row/count]
		}
		count *= len(choices)
	}
	return rows, count, nil
}

// choices appends p's distinct values: at least one, and at most one too many.
func (t *Template) choices(r *http.Request, p *Placeholder, choices []value) []value {
	var room [1]string
	for _, text := range p.Values(r, room[:0]) {
		v := t.valueOf(p, text)
		if text == "" {
			v = t.standIn(r, p)
		}
		if !slices.Contains(choices, v) {
			if choices = append(choices, v); len(choices) > MaxBuckets {
				break
			}
		}
	}
	return choices
}

// standIn keeps clients that lack a value apart: one bucket for them all would
// let any of them starve the rest, and no bucket would be no limit.
func (t *Template) standIn(r *http.Request, p *Placeholder) value {
	v := t.valueOf(p, clientAddress(r, t.advisor))
	if !p.isClientAddress {
		v.tag = tagStandIn
	}
	return v
}

func (t *Template) valueOf(p *Placeholder, text string) value {
	addr, ok := parseAddress(text, !p.keepsPort)
	if !ok {
		return value{tag: tagText, text: text}
	}
	bits := t.ipv6Bits
	if addr = addr.Unmap(); addr.Is4() {
		bits = t.ipv4Bits
	}
	network, _ := addr.Prefix(bits) // the lengths were checked at load
	return value{tag: tagAddress, network: network}
}

// digest puts a tag and a length before every part, so that "ab"+"c" is not "a"+"bc".
func (t *Template) digest(values []value) tokenbucket.ID {
	var room [256]byte
	b := room[:0]
	for i, text := range t.texts {
		b = append(binary.AppendUvarint(b, uint64(len(text))), text...)
		if i == len(values) {
			break
		}
		v := &values[i]
		b = append(binary.AppendUvarint(append(b, byte(v.tag)), uint64(len(v.text))), v.text...)
		if v.tag != tagText {
			address := v.network.Addr().As16()
			b = append(append(b, address[:]...), byte(v.network.Bits()))
		}
	}
	return tokenbucket.NewID(b)
}
