package tokenbucket

import (
	"errors"
	"fmt"
	"math"
	"time"
)

// A Kind says what an [Op] does. The Redis script relies on these values.
type Kind uint8

// The operations on a key's limit, then those on its permits.
const (
	Take     Kind = iota // take Cost tokens if they are there
	Check                // answer as Take does, and start its ban, but take nothing
	CheckBan             // refuse only if the key is banned
	Peek                 // report the state
	Ban                  // ban the key for Ban from now; for no time, lift its ban
	Add                  // use Cost more tokens, there or not; a negative Cost gives back
	Grant                // let a quota admit Cost more in this period, or if that is negative, less
	Repay                // an Add for a [Debt], which also makes a ban last at least Ban
	Reset                // lift the ban, and forget what is used, except in a quota

	Acquire // give Holder a permit if fewer than Permits are held
	Hold    // give Holder a permit, free or not, or renew its lease
	Release // free Holder's permit
)

// OnPermits reports whether k works on a key's permits and not on its limit.
func (k Kind) OnPermits() bool { return k >= Acquire }

// Lease is how long a permit stays held after its last Acquire or Hold.
const Lease = 12 * time.Second

// An Op is one operation on one key.
type Op struct {
	Kind Kind
	// DryRun keeps this op's refusal from refusing the others of its request.
	DryRun bool
	Key    Key
	Limit  Limit

	// Cost is in tokens. A Take or a Check needs one above zero.
	Cost float64
	// Stamp dates an Add or a Repay on a window or a quota, and picks the period that
	// a Peek at a quota reports. It comes from a [Standing], or is zero for the present.
	Stamp int64
	// MaxWait lets a Take on a bucket borrow the tokens that are due within this time.
	MaxWait time.Duration
	// Pending is the tokens promised to requests that may yet be charged. They
	// count against a Check, but never start a ban.
	Pending float64
	// Ban is how long a Take or Check that finds too few tokens bans the key. In a
	// Reset, it is the longest ban that a Repay may yet bring.
	Ban time.Duration

	// Doubt is further tokens that a Repay adds, but only as far as Floor are used.
	Doubt, Floor float64
	// parts are those of a Repay that [Memory.Repayment] has made for a window or a quota.
	// They are behind a pointer, so that ops can be compared.
	parts *[]Part
	// Age is how long ago a Repay's debt arose. A store that processes share
	// withholds the op if the key has been Reset since.
	Age time.Duration

	Permits int    // how many the key has
	Holder  uint64 // who holds the permit; a random number will do
}

// A Part is what an Add or a Repay does at one date of a window or a quota. Its fields are as an [Op]'s.
//
// In a part with no Doubt, Floor is how much of the later parts' floors is use of this date.
// If that has expired by the time the op runs, those floors are so much lower.
type Part struct {
	Stamp              int64
	Cost, Doubt, Floor float64
}

// Parts returns the parts of an Add or a Repay, in the order in which they apply.
func (op *Op) Parts() []Part {
	switch {
	case op.parts != nil:
		return *op.parts
	case op.Kind == Add:
		return []Part{{Stamp: op.Stamp, Cost: op.Cost}}
	case op.Kind == Repay && (op.Cost != 0 || op.Doubt != 0):
		return []Part{{op.Stamp, op.Cost, op.Doubt, op.Floor}}
	default:
		return nil
	}
}

// Work returns roughly what op costs a store, where a take from a bucket is 1. A
// window costs most, since it can have many entries to read and write.
func (op *Op) Work() int {
	switch {
	case op.Kind.OnPermits() || op.Limit.algorithm == TokenBucket:
		return 1
	case op.Limit.algorithm == CalendarQuota:
		return 2
	case op.parts != nil:
		return 8 + len(*op.parts)/4
	default:
		return 8
	}
}

// Validate reports whether op is safe to run. Stores call it on every op.
func (op *Op) Validate() error {
	switch {
	case op.Kind > Release:
		return fmt.Errorf("tokenbucket: unknown kind of op %d", op.Kind)
	case math.IsNaN(op.Cost) || math.IsInf(op.Cost, 0) || op.Cost < 0 && (op.Kind < Add || op.Kind > Repay):
		return fmt.Errorf("tokenbucket: %v is not a cost", op.Cost)
	case op.Kind <= Check && op.Cost == 0:
		return errors.New("tokenbucket: a Take or a Check with no Cost would limit nothing: set Cost, as a rule to 1")
	case op.Kind == CheckBan && op.Cost != 0:
		return errors.New("tokenbucket: a CheckBan takes no Cost")
	case !(op.Pending >= 0 && op.Doubt >= 0 && op.Floor >= 0): // NaN too
		return errors.New("tokenbucket: Pending, Doubt and Floor cannot be negative")
	case min(op.MaxWait, op.Ban) < 0 || max(op.MaxWait, op.Ban) > MaxDuration:
		return errors.New("tokenbucket: MaxWait and Ban must be between zero and ten years")
	case op.MaxWait > 0 && op.Limit.HasLedger():
		return errors.New("tokenbucket: only a token bucket has tokens to borrow: leave MaxWait zero")
	case op.Kind == Grant && op.Limit.algorithm != CalendarQuota:
		return errors.New("tokenbucket: only a quota takes a Grant")
	}
	return nil
}

// Validate reports whether ops are safe to run, and results has room for their answers.
func Validate(ops []Op, results []Result) error {
	if len(results) < len(ops) {
		return fmt.Errorf("tokenbucket: %d results are too few for %d ops", len(results), len(ops))
	}
	for i := range ops {
		if err := ops[i].Validate(); err != nil {
			return err
		}
	}
	return nil
}

// CanFit reports whether a key that has used nothing would be granted op's cost.
func (op *Op) CanFit() bool { return op.Cost <= float64(op.Limit.burst) }

// Undo returns the op that gives back what op took when it was granted, and
// false if op takes nothing.
func (op Op) Undo() (Op, bool) {
	switch op.Kind {
	case Take:
		op.Kind, op.Cost = Add, -op.Cost
	case Acquire:
		op.Kind = Release
	default:
		return op, false
	}
	return op, true
}
