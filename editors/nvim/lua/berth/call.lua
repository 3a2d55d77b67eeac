-- One use of a subcommand, and what it is about: its arguments, else what is under the cursor, else the user's pick.
local ask = require("berth.ask")
local async = require("berth.async")

---@class berth.Target
---@field sandbox? berth.Sandbox
---@field ref? string a name or an id instead, where the sandbox may be gone
---@field path? string
---@field run? berth.Run
---@field port? integer
---@field task? berth.Task
---@field command? string[]

---@class berth.Input
---@field args string[]
---@field raw? string all that follows the subcommand, as it was typed
---@field selection? string

---@class berth.Call: berth.Input
---@field project berth.Project
---@field target berth.Target
local Call = {}
Call.__index = Call

---@param project berth.Project
---@param input berth.Input
---@param target berth.Target
---@return berth.Call
function Call.new(project, input, target)
  -- An argument beats the cursor altogether.
  target = input.args[1] and {} or target
  target.sandbox = target.sandbox or target.ref and project:find(target.ref)
  return setmetatable(vim.tbl_extend("force", input, { project = project, target = target }), Call)
end

---@param sandbox berth.Sandbox
---@return string
function Call.describe(sandbox)
  return ("%s  %s  %s"):format(sandbox.name, sandbox.state, sandbox.branch or sandbox.checkout)
end

---@async
---@return berth.Sandbox
function Call:sandbox()
  local ref, all = self.args[1] or self.target.ref, self.project:list()
  if ref then
    return self.project:find(ref) or self.project:request("sandbox/get", { sandbox = ref })
  elseif self.target.sandbox then
    return self.target.sandbox
  elseif self.target.run then
    return self.project:request("sandbox/get", { sandbox = self.target.run.sandboxId })
  elseif #all == 0 then
    async.fail("this project has no sandbox; :Berth create makes one")
  end
  return #all == 1 and all[1] or ask.select("Which sandbox?", all, Call.describe)
end

---@return string[]
function Call:paths()
  return #self.args > 1 and vim.list_slice(self.args, 2) or { self.target.path }
end

return Call
