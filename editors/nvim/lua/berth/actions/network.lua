local ask = require("berth.ask")
local async = require("berth.async")
local messages = require("berth.messages")

local M = {}

---@async
---@param call berth.Call
---@param known integer[]
---@return integer
local function choose_port(call, known)
  local answer = call.args[2] or call.target.port or #known == 1 and known[1]
  answer = answer or #known > 1 and ask.select("Which port?", known, tostring) or ask.input("Port inside the sandbox: ")
  return tonumber(tostring(answer), 10) or async.fail(("%q is not a port"):format(answer))
end

---@async
---@param call berth.Call
function M.port(call)
  local sandbox = call:sandbox()
  local port = call.project:perform(
    "publishing",
    "port/publish",
    { sandbox = sandbox.id, port = choose_port(call, sandbox.listening or {}) }
  )
  local opened = vim.ui.open(port.url)
  messages.tell(
    ("port %d of %s is at %s%s"):format(port.port, sandbox.name, port.url, opened and "" or "; no browser was found")
  )
end

---@async
---@param call berth.Call
function M.unpublish(call)
  local sandbox = call:sandbox()
  local port = choose_port(
    call,
    vim.tbl_map(function(published)
      return published.port
    end, sandbox.ports or {})
  )
  call.project:request("port/unpublish", { sandbox = sandbox.id, port = port })
  messages.tell(("port %d of %s is closed"):format(port, sandbox.name))
end

---@async
---@param call berth.Call
function M.allow(call)
  local sandbox, rule = call:sandbox(), call.args[2]
  if not rule then
    local refused = vim
      .iter(call.project:request("net/log", { sandbox = sandbox.id }).entries)
      :rev()
      :map(function(entry)
        return entry.rule
      end)
      :totable()
    rule = #refused > 0 and ask.select("Let " .. sandbox.name .. " reach which?", refused)
      or ask.input("Host to allow: ")
  end
  if rule ~= "" then
    call.project:request("net/allow", { sandbox = sandbox.id, rule = rule })
    messages.tell(("%s may reach %s"):format(sandbox.name, rule))
  end
end

return M
