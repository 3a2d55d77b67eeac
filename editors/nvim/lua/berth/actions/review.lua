local files = require("berth.files")
local messages = require("berth.messages")
local text = require("berth.text")
local windows = require("berth.windows")

local M = {}

-- Each entry of the quickfix list is a buffer.
local MOST_ENTRIES = 2000

---@async
---@param call berth.Call
function M.changes(call)
  local sandbox, items, alerts = call:sandbox(), {}, {}
  ---@type berth.ChangesResult
  local work = call.project:perform("comparing", "changes/list", { sandbox = sandbox.id })
  for _, alert in ipairs(work.alerts or {}) do
    alerts[alert.path] = alert.reason
  end
  for _, change in ipairs(vim.list_slice(work.changes, 1, MOST_ENTRIES)) do
    local alert = alerts[change.path]
    table.insert(items, {
      bufnr = files.buffer(call.project, sandbox.name, change.path),
      module = text.line(change.path),
      lnum = 1,
      type = alert and "W" or "",
      text = text.line(change.kind .. " " .. text.counts(change) .. (alert and "; " .. alert or "")),
    })
  end
  vim.fn.setqflist({}, " ", { title = "berth: the changes of " .. sandbox.name, items = items })
  if #items == 0 then
    return messages.tell(sandbox.name .. " has no changes")
  end
  vim.cmd("botright copen")
  local cut = #items < #work.changes or work.truncated
  messages.tell(
    cut and "only the first files are listed" or ":Berth diff in one of these files compares it with the base"
  )
end

---@async
---@param project berth.Project
---@param sandbox berth.Sandbox
---@param path string
local function side_by_side(project, sandbox, path)
  local change = vim.iter(project:request("changes/list", { sandbox = sandbox.id }).changes):find(function(candidate)
    return candidate.path == path
  end)
  local base = files.buffer(project, sandbox.name .. "@base", change and change.from or path)
  vim.cmd("tab split")
  vim.api.nvim_win_set_buf(0, base)
  vim.bo[base].bufhidden = "wipe" -- the base moves with each merge
  vim.wo[0][0].winbar = " before (:tabclose ends the comparison)"
  vim.cmd("diffthis | rightbelow vsplit")
  vim.api.nvim_win_set_buf(0, files.buffer(project, sandbox.name, path))
  vim.wo[0][0].winbar = " now, in " .. sandbox.name
  vim.cmd.diffthis()
end

---@async
---@param call berth.Call
function M.diff(call)
  local project, work, paths = call.project, call:sandbox(), call:paths()
  if #paths == 1 and project.sandboxes[work.id] then
    return side_by_side(project, project.sandboxes[work.id], paths[1])
  end
  local patch = project:perform("comparing", "changes/diff", { sandbox = work.id, paths = paths })
  if patch.diff == "" then
    return messages.tell(work.name .. " has no changes")
  end
  local buf = windows.scratch(project, "berth-diff://" .. work.id .. "/" .. work.name, "diff")
  require("berth.content").set_lines(buf, vim.split(patch.diff:gsub("\n$", ""), "\n", { plain = true }))
  windows.set_target(buf, function()
    return { ref = work.id, run = project.runs[work.id] }
  end)
  windows.edit(buf)
  messages.tell(
    patch.truncated and "the patch is cut off at 16 MiB"
      or ":Berth merge takes this work, and :Berth apply puts it in your tree"
  )
end

return M
