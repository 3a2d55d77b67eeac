---@meta
-- The parts of berth's protocol that the plugin reads. docs/protocol.schema.json has all of it.

---@class berth.Sandbox
---@field id string
---@field name string
---@field checkout string
---@field backend string
---@field state "creating"|"running"|"stopped"|"broken"|"removed"
---@field problem? string
---@field branch? string
---@field head? string
---@field target? string
---@field operation? berth.Operation
---@field hostPath? string
---@field drift boolean
---@field ports? berth.Port[]
---@field listening? integer[]
---@field overlaps? berth.Overlap[]
---@field createdAt string
---@field removedAt? string

---@class berth.Operation
---@field kind string
---@field conflicts string[]

---@class berth.Port
---@field port integer
---@field url string
---@field problem? string

---@class berth.Run
---@field id string
---@field sandbox string
---@field sandboxId string
---@field agent string
---@field label? string
---@field title string
---@field question? string
---@field status "queued"|"running"|"waiting"|"succeeded"|"needsInput"|"failed"|"cancelled"|"interrupted"
---@field iterations integer
---@field maxIterations integer
---@field commits berth.Commit[]
---@field error? string
---@field hint? string
---@field removed? boolean
---@field startedAt string

---@class berth.RunEvent
---@field run string
---@field seq integer
---@field type string
---@field iteration integer
---@field text? string
---@field tool? string
---@field failed? boolean
---@field exitCode? integer
---@field check? berth.CheckResult
---@field result? berth.Run

---@class berth.CheckResult
---@field command string
---@field exitCode integer
---@field output? string

---@class berth.Commit
---@field sha string
---@field subject string

---@class berth.FileChange
---@field path string
---@field kind string
---@field from? string
---@field added integer
---@field removed integer
---@field binary? boolean
---@field uncounted? boolean
---@field uncommitted? boolean
---@field conflicted? boolean

---@class berth.ChangesResult
---@field revision string
---@field target? string
---@field operation? berth.Operation
---@field problems? berth.Error[]
---@field changes berth.FileChange[]
---@field commits berth.Commit[]
---@field alerts? berth.Alert[]
---@field notes? string[]
---@field truncated? boolean

---@class berth.Alert
---@field sandbox string
---@field path string
---@field reason string

---@class berth.Overlap
---@field path string
---@field sandboxes string[]
---@field userTree? boolean

---@class berth.WatchEvent
---@field sandbox string
---@field resync? boolean
---@field changes berth.Change[]

---@class berth.Change
---@field path string
---@field kind string
---@field hash? string

---@class berth.RemoveResult
---@field keptBranch? string
---@field lacks? string[]

---@class berth.Trust
---@field directory string
---@field trusted boolean
---@field digest string
---@field asks berth.Setting[]

---@class berth.Setting
---@field key string
---@field value any
---@field source string
---@field line? integer
---@field needsTrust? string
---@field dropped? boolean
---@field files? berth.FileText[]

---@class berth.FileText
---@field path string
---@field text string

---@class berth.Error
---@field kind string
---@field message string
---@field hint? string
---@field paths? string[]
---@field details? string[]
---@field actions? berth.Action[]

---@class berth.Action
---@field title string
---@field method string
---@field params table
