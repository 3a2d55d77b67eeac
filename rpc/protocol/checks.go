package protocol

// CheckResult is how one of the user's checks went, on the revision that would land.
type CheckResult struct {
	Command  string `json:"command"`
	ExitCode int    `json:"exitCode"`
	// Output is the end of what a failed one printed.
	Output     string `json:"output,omitempty"`
	DurationMs int64  `json:"durationMs,omitempty"`
}
