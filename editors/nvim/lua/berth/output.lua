-- A run's events, in a buffer.
local async = require("berth.async")
local events = require("berth.events")
local text = require("berth.text")
local windows = require("berth.windows")

local M = {}

---@class berth.Output
---@field project berth.Project
---@field buf integer
---@field seq integer of the last event taken
---@field queued berth.Chunk[] one for each line
---@field ended? boolean
---@field flush fun()

---@type table<string, berth.Output> by the run's id
local outputs = {}
local namespace = vim.api.nvim_create_namespace("berth.output")

-- `berth logs` has what is dropped.
local MOST_LINES, MOST_OF_LINE, FLUSH_MS = 10000, 4000, 30
local MOST_OF_BRIEF = 160

---@param output berth.Output
local function flush(output)
  local buf, chunks = output.buf, vim.list_slice(output.queued, math.max(1, #output.queued - MOST_LINES + 1))
  output.queued = {}
  if not vim.api.nvim_buf_is_loaded(buf) then
    return
  end
  local count = vim.api.nvim_buf_line_count(buf)
  local following = vim.tbl_filter(function(window)
    return vim.api.nvim_win_get_cursor(window)[1] == count
  end, vim.fn.win_findbuf(buf))
  vim.bo[buf].modifiable = true
  vim.api.nvim_buf_set_lines(
    buf,
    count,
    count,
    true,
    vim.tbl_map(function(chunk)
      return chunk[1]
    end, chunks)
  )
  for i, chunk in ipairs(chunks) do
    if chunk[2] then
      vim.api.nvim_buf_set_extmark(buf, namespace, count + i - 1, 0, { end_col = #chunk[1], hl_group = chunk[2] })
    end
  end
  local excess = count + #chunks - MOST_LINES
  if excess > 1 then
    vim.api.nvim_buf_clear_namespace(buf, namespace, 1, excess + 1)
    vim.api.nvim_buf_set_lines(buf, 1, excess + 1, true, { "(`berth logs` has the earlier lines)" })
  end
  vim.bo[buf].modifiable = false
  for _, window in ipairs(following) do
    vim.api.nvim_win_set_cursor(window, { vim.api.nvim_buf_line_count(buf), 0 })
  end
end

---@param run berth.Run
---@return string
local function summary(run)
  local lines = { "", ("%s, with %s"):format(text.status(run), text.count(#run.commits, "commit")) }
  vim.list_extend(lines, { run.question })
  vim.list_extend(lines, { run.hint })
  for _, commit in ipairs(run.commits) do
    table.insert(lines, ("  %.8s %s"):format(commit.sha, commit.subject))
  end
  table.insert(
    lines,
    ("%s reviews the work, and %s merges it"):format(windows.key_for("diff"), windows.key_for("merge"))
  )
  return table.concat(lines, "\n")
end

---@param said? string
---@return string
local function brief(said)
  return text.first(((said or ""):gsub("%s+", " ")), MOST_OF_BRIEF)
end

---@type table<string, fun(event: berth.RunEvent): string?, string?> each gives the text and its highlight group
local formats = {
  text = function(event)
    return event.text or ""
  end,
  iteration = function(event)
    return event.iteration > 1 and "== iteration " .. event.iteration or nil, "Title"
  end,
  prompt = function(event)
    return "prompt: " .. brief(event.text), "Comment"
  end,
  toolCall = function(event)
    return ("> %s %s"):format(event.tool or "", brief(event.text)), "Comment"
  end,
  toolResult = function(event)
    if not event.failed then
      return "< " .. brief(event.text), "Comment"
    end
    return ("< failed%s: %s"):format(event.exitCode and " with " .. event.exitCode or "", brief(event.text)),
      "WarningMsg"
  end,
  checking = function(event)
    return "checking: " .. brief(((event.text or ""):gsub("\n", "; "))), "Comment"
  end,
  check = function(event)
    local check = assert(event.check)
    if check.exitCode == 0 then
      return "check passed: " .. brief(check.command), "DiagnosticOk"
    end
    local said = ("check failed with %d: %s\n%s"):format(check.exitCode, brief(check.command), check.output or "")
    return vim.trim(said), "WarningMsg"
  end,
  finished = function(event)
    return summary(assert(event.result)), "Title"
  end,
}
for kind, group in pairs({ log = "Comment", retry = "WarningMsg", notice = "WarningMsg", error = "ErrorMsg" }) do
  formats[kind] = function(event)
    return event.text, group
  end
end

---@param event berth.RunEvent
events.on({ "RunOutput" }, function(project, event)
  local output = outputs[event.run]
  if not output or event.seq <= output.seq then
    return
  elseif not vim.api.nvim_buf_is_loaded(output.buf) then
    outputs[event.run] = nil
    return async.quietly(function()
      project:request("run/unsubscribe", { run = event.run })
    end)
  end
  output.seq, output.ended = event.seq, event.type == "finished"
  local said, group = (formats[event.type] or function() end)(event)
  for _, line in ipairs(said and text.lines(said) or {}) do
    table.insert(output.queued, { #line > MOST_OF_LINE and line:sub(1, MOST_OF_LINE) .. "…" or line, group })
  end
  output.flush()
end)

events.on({ "Connect" }, function(project)
  for id, output in pairs(outputs) do
    if output.project == project and not output.ended then
      async.quietly(function()
        project:request("run/subscribe", { run = id, since = output.seq })
      end)
    end
  end
end)

---@async
---@param project berth.Project
---@param run berth.Run
---@param aside? boolean leaves the cursor where it is
function M.open(project, run, aside)
  local buf, new = windows.scratch(project, "berth-run://" .. run.id, "berth-run")
  local function show()
    windows.show(buf, require("berth.config").values.output_window)
  end
  if not aside then
    show()
  elseif vim.fn.getcmdwintype() == "" then
    vim.api.nvim_win_call(0, show)
  end
  if not new then
    return
  end
  local output = { project = project, buf = buf, seq = 0, queued = {} }
  output.flush = async.coalesce(FLUSH_MS, function()
    flush(output)
  end)
  require("berth.content").set_lines(
    buf,
    { ("%s in %s (%s cancels)"):format(run.agent, run.sandbox, windows.key_for("cancel")) }
  )
  vim.api.nvim_buf_set_extmark(buf, namespace, 0, 0, { line_hl_group = "Title" })
  windows.map_keys(buf, function()
    return { sandbox = project.sandboxes[run.sandboxId], run = project.runs[run.id] or run }
  end)
  -- An earlier buffer's subscription may still be sending from further on.
  project:request("run/unsubscribe", { run = run.id })
  outputs[run.id] = output
  project:request("run/subscribe", { run = run.id })
end

return M
