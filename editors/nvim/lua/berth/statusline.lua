local Project = require("berth.project")
local async = require("berth.async")
local text = require("berth.text")

local M = {}

---@return string
function M.text()
  local project, parts = Project.known(), {}
  if not project then
    return ""
  end
  local count, working =
    vim.tbl_count(project.sandboxes), #vim.tbl_filter(Project.is_active, vim.tbl_values(project.runs))
  local _, task = next(project.tasks)
  for _, part in ipairs({
    not project.online and "offline",
    count > 0 and text.count(count, "sandbox"),
    working > 0 and text.count(working, "agent") .. " at work",
    task ~= nil and task.title .. "…",
    vim.b.berth_conflict ~= nil and "file " .. vim.b.berth_conflict,
  }) do
    parts[#parts + 1] = part or nil
  end
  return #parts > 0 and "berth: " .. table.concat(parts, ", ") or ""
end

require("berth.events").on(
  { "Update", "Connect", "Disconnect", "Sandbox", "Run" },
  async.coalesce(50, function()
    vim.cmd.redrawstatus({ bang = true })
  end)
)

return M
