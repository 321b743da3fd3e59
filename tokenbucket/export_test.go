package tokenbucket

import "time"

// NewMemoryAt returns a store on a clock that a test moves.
func NewMemoryAt(maxKeys int, now func() time.Time) *Memory {
	return newMemory(maxKeys, func() int64 { return now().UnixMicro() })
}
