package tokenbucket

import (
	"cmp"
	"slices"
)

// A Ledger is the state of a window or a quota: its use, with dates. The zero
// Ledger has none. A ban is not in it, but in the key's [Bucket].
type Ledger struct {
	Used Entries
	// Extra is what each of a quota's periods was granted beyond the count.
	Extra Entries
}

// An Entry is tokens with a date. In a window, its Stamp is an instant, in
// microseconds since the Unix epoch. In a quota, it is the number of a [Period].
type Entry struct {
	Stamp  int64
	Tokens float64
}

// Entries are in order of their stamps. No two have the same one, and none has zero tokens.
//
// The methods that return Entries reuse the memory, as append does.
type Entries []Entry

func (l Ledger) isEmpty() bool { return len(l.Used) == 0 && len(l.Extra) == 0 }

func (l Ledger) clone() Ledger { return Ledger{slices.Clone(l.Used), slices.Clone(l.Extra)} }

// search returns the index of the first entry at or after stamp, and whether it is at it.
func (es Entries) search(stamp int64) (int, bool) {
	return slices.BinarySearchFunc(es, stamp, func(e Entry, stamp int64) int { return cmp.Compare(e.Stamp, stamp) })
}

// between returns the entries from one stamp to another, both included.
func (es Entries) between(first, last int64) Entries {
	from, _ := es.search(first)
	to, _ := es.search(last + 1)
	return es[from:max(from, to)]
}

// sum adds the tokens up, newest first. In that order, each partial sum is exactly the sum
// that is left once the older entries have expired, so a promised wait holds to the bit.
func (es Entries) sum() (tokens float64) {
	for _, e := range slices.Backward(es) {
		tokens += e.Tokens
	}
	return tokens
}

// plus adds tokens, which may be negative, to the entry with this stamp.
func (es Entries) plus(stamp int64, tokens float64) Entries {
	i, found := es.search(stamp)
	if !found {
		es = slices.Insert(es, i, Entry{Stamp: stamp})
	}
	es[i].Tokens = max(-MaxCount, min(es[i].Tokens+tokens, MaxCount))
	if es[i].Tokens == 0 {
		es = slices.Delete(es, i, i+1)
	}
	return es
}

// minus takes up to so many tokens from the entries from one stamp to another, oldest first.
func (es Entries) minus(first, last int64, tokens float64) Entries {
	i, _ := es.search(first)
	for ; tokens > 0 && i < len(es) && es[i].Stamp <= last; i++ {
		taken := min(tokens, es[i].Tokens)
		es[i].Tokens -= taken
		tokens -= taken
	}
	return slices.DeleteFunc(es, func(e Entry) bool { return e.Tokens == 0 })
}

// roundedUp moves each stamp up to a multiple of grain, and merges those that meet.
func (es Entries) roundedUp(grain int64) Entries {
	merged := es[:0]
	for _, e := range es {
		e.Stamp = roundUp(e.Stamp, grain)
		if last := len(merged) - 1; last >= 0 && merged[last].Stamp == e.Stamp {
			merged[last].Tokens = min(merged[last].Tokens+e.Tokens, MaxCount)
		} else {
			merged = append(merged, e)
		}
	}
	return merged
}

func roundUp(n, grain int64) int64 { return (n + grain - 1) / grain * grain }
