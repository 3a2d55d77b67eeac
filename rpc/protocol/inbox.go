package protocol

import "time"

// Activity says what a sandbox's agents are doing, and whether they need the user.
type Activity string

// The activities. A sandbox in review has work that has not landed.
const (
	ActivityWorking    Activity = "working"
	ActivityNeedsInput Activity = "needsInput"
	ActivityReview     Activity = "review"
	ActivityFailed     Activity = "failed"
	ActivityIdle       Activity = "idle"
)

// NeedsUser reports whether a sandbox with this activity is in the inbox.
func (a Activity) NeedsUser() bool {
	return a == ActivityNeedsInput || a == ActivityReview || a == ActivityFailed
}

// InboxParams selects what the inbox lists.
type InboxParams struct {
	// All lists that of every project.
	All bool `json:"all,omitempty"`
}

// Inbox holds what needs the user, oldest first.
type Inbox struct {
	Items []InboxItem `json:"items"`
}

// InboxItem is a sandbox, or one task in it, that needs the user.
type InboxItem struct {
	// Sandbox is its name.
	Sandbox   string   `json:"sandbox"`
	SandboxID string   `json:"sandboxId"`
	Project   string   `json:"project"`
	Run       string   `json:"run,omitempty"`
	Activity  Activity `json:"activity"`
	Title     string   `json:"title"`
	// Message is the question, the failure, or what there is to review.
	Message string    `json:"message,omitempty"`
	Since   time.Time `json:"since"`
	// Next has the arguments of the berth command that deals with it. A last one in capitals stands for the user's own words.
	Next []string `json:"next"`
}
