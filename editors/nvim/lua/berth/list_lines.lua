-- What the list shows. It knows nothing of buffers.
local Project = require("berth.project")
local key_for = require("berth.windows").key_for
local notices = require("berth.notices")
local text = require("berth.text")

local M = {}

---@alias berth.Chunk { [1]: string, [2]: string? } text and its highlight group

---@class berth.Line
---@field chunks berth.Chunk[]
---@field target berth.Target

local MOST_FILES = 100

local kinds = {
  created = { "A", "Added" },
  changed = { "M", "Changed" },
  deleted = { "D", "Removed" },
  renamed = { "R", "Changed" },
}
local colours = {
  running = "DiagnosticOk",
  succeeded = "DiagnosticOk",
  creating = "DiagnosticInfo",
  queued = "DiagnosticInfo",
  waiting = "DiagnosticWarn",
  needsInput = "DiagnosticWarn",
  broken = "DiagnosticError",
  failed = "DiagnosticError",
}

---@param add fun(target: berth.Target, ...: berth.Chunk)
---@param names string[]
local function add_keys(add, names)
  local chunks = {}
  for _, name in ipairs(names) do
    vim.list_extend(chunks, { { key_for(name), "Special" }, { " " .. name .. "  ", "Comment" } })
  end
  add({}, unpack(chunks))
end

---@param add fun(target: berth.Target, ...: berth.Chunk)
---@param sandbox berth.Sandbox
---@param work berth.ChangesResult
local function add_work(add, sandbox, work)
  local marks = {}
  for _, overlap in ipairs(sandbox.overlaps or {}) do
    marks[overlap.path] = " also changed elsewhere"
  end
  for _, alert in ipairs(work.alerts or {}) do
    marks[alert.path] = " your machine may run this"
  end
  for _, note in ipairs(work.notes or {}) do
    add({ sandbox = sandbox }, { "  " .. note, "WarningMsg" })
  end
  if #work.commits > 0 then
    add(
      { sandbox = sandbox },
      { "  " .. text.count(#work.commits, "commit") .. ", last: " .. work.commits[1].subject, "Comment" }
    )
  elseif #work.changes == 0 then
    add({ sandbox = sandbox }, { "  no changes", "Comment" })
  end
  for _, change in ipairs(vim.list_slice(work.changes, 1, MOST_FILES)) do
    local kind = kinds[change.kind] or kinds.changed
    add(
      { sandbox = sandbox, path = change.path },
      { "  " .. kind[1] .. " ", kind[2] },
      { change.path },
      { " " .. text.counts(change) .. (change.uncommitted and " uncommitted" or ""), "Comment" },
      { (change.conflicted and " conflicts" or "") .. (marks[change.path] or ""), "WarningMsg" }
    )
  end
  if #work.changes > MOST_FILES then
    add(
      { sandbox = sandbox },
      { ("  and %d more: %s"):format(#work.changes - MOST_FILES, key_for("changes")), "Comment" }
    )
  end
end

---@param add fun(target: berth.Target, ...: berth.Chunk)
---@param project berth.Project
---@param sandbox berth.Sandbox
---@param work? berth.ChangesResult
local function add_sandbox(add, project, sandbox, work)
  local own = { sandbox = sandbox }
  add(
    own,
    { sandbox.name, "Title" },
    { "  " .. sandbox.state, colours[sandbox.state] or "Comment" },
    { "  " .. sandbox.checkout .. "  " .. (sandbox.branch or ""), "Comment" }
  )
  if sandbox.problem or sandbox.drift then
    add(own, { ("  %s: %s recreates it"):format(sandbox.problem or "out of date", key_for("recreate")), "WarningMsg" })
  end
  if sandbox.operation then
    local conflicts = sandbox.operation.conflicts
    local step = #conflicts > 0 and text.count(#conflicts, "file") .. " to solve" or key_for("update") .. " finishes it"
    add(own, { ("  unfinished %s: %s"):format(sandbox.operation.kind, step), "WarningMsg" })
    for _, path in ipairs(vim.list_slice(conflicts, 1, MOST_FILES)) do
      add({ sandbox = sandbox, path = path }, { "  U ", "WarningMsg" }, { path })
    end
  end
  for i, run in ipairs(project:runs_of(sandbox)) do
    if i == 1 or Project.is_active(run) then
      local round = run.maxIterations > 1 and (" %d/%d"):format(run.iterations, run.maxIterations) or ""
      add(
        { sandbox = sandbox, run = run },
        { "  agent " .. run.agent },
        { " " .. text.status(run) .. round, colours[run.status] or "Comment" },
        { " " .. (run.label or run.title), "Comment" }
      )
    end
  end
  local published = {}
  for _, port in ipairs(sandbox.ports or {}) do
    published[port.port] = true
    add(
      { sandbox = sandbox, port = port.port },
      { "  port " .. port.port .. " " },
      { port.problem or port.url, port.problem and "WarningMsg" or "Underlined" }
    )
  end
  for _, port in ipairs(vim.list_slice(sandbox.listening or {}, 1, 10)) do
    if not published[port] then
      add({ sandbox = sandbox, port = port }, { "  port " .. port }, { " not published", "Comment" })
    end
  end
  if work then
    add_work(add, sandbox, work)
  end
end

---@param project berth.Project
---@param work table<string, berth.ChangesResult> by the sandbox's id
---@return berth.Line[]
function M.render(project, work)
  local lines = {}
  local function add(target, ...)
    table.insert(lines, { target = target, chunks = { ... } })
  end
  add(
    {},
    { "Sandboxes of " .. vim.fs.basename(project.path or project.dir), "Directory" },
    { project.online and "" or "  offline", "DiagnosticError" }
  )
  add_keys(add, { "create", "run", "diff", "merge", "remove", "help" })
  for _, task in vim.spairs(project.tasks) do
    add(
      { task = task },
      { task.title .. "… ", "DiagnosticInfo" },
      { key_for("cancel") .. " cancels  " .. (task.message or ""), "Comment" }
    )
  end
  for _, sandbox in ipairs(project:list()) do
    add({})
    add_sandbox(add, project, sandbox, work[sandbox.id])
  end
  if next(project.sandboxes) == nil then
    add({})
    add({}, { "A sandbox is a copy of this project in which an agent" })
    add({}, { "works without reaching the rest of your machine." })
    add({}, { "Press " }, { key_for("run"), "Special" }, { " to give an agent a task in a new one." })
  end
  for i, notice in ipairs(notices.of[project]) do
    if i == 1 then
      add({})
      add({}, { "Notices", "Directory" })
    end
    add(
      { command = notice.command },
      { "  " .. notice.text, notice.level >= vim.log.levels.WARN and "WarningMsg" or nil },
      { notice.command and ("  %s %s"):format(key_for("open"), notice.command[1]) or "", "Comment" }
    )
  end
  return lines
end

return M
