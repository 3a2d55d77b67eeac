-- What is known of one project, kept current over one connection.
local Connection = require("berth.connection")
local async = require("berth.async")
local events = require("berth.events")

---@class berth.Task a request that the user waits for
---@field title string
---@field message? string
---@field cancel? fun()

---@class berth.Project
---@field dir string where its connection starts
---@field path? string what the host knows it by
---@field sandboxes table<string, berth.Sandbox> by id
---@field runs table<string, berth.Run> by id
---@field tasks table<integer, berth.Task> by progress token
---@field online boolean
---@field private connection? berth.Connection
---@field private waiting? fun(err: berth.Error?)[] those who wait for a connection that is being made
---@field private retries integer
local Project = {}
Project.__index = Project

---@type table<string, berth.Project> by directory
local projects = {}
local last_token = 0

-- The pause before connecting again doubles from the first. After the last try, the next command connects.
local FIRST_PAUSE_MS, MOST_RETRIES = 200, 7

---@return berth.Project[]
function Project.all()
  return vim.tbl_values(projects)
end

---That of a buffer of the plugin's, or else of the current directory.
---@param buf? integer
---@return string
local function current_dir(buf)
  local cwd = vim.fn.getcwd(0)
  return vim.b[buf or 0].berth_project or vim.fs.root(cwd .. "/.", ".git") or cwd
end

---@return berth.Project?
function Project.known()
  return projects[current_dir()]
end

---@async
---@param buf? integer
---@return berth.Project
function Project.current(buf)
  local dir = current_dir(buf)
  local self = projects[dir]
    or setmetatable({ dir = dir, sandboxes = {}, runs = {}, tasks = {}, online = false, retries = 0 }, Project)
  projects[dir] = self
  require("berth.follow")
  require("berth.notices")
  self:connect()
  projects[dir]:connect() -- it may have turned out to be another
  return projects[dir]
end

---@async
function Project:connect()
  if self.online then
    return
  end
  local err = async.await(function(done)
    if self.waiting then
      return table.insert(self.waiting, done)
    end
    self.waiting = { done }
    local function finish(failure)
      local waiting = self.waiting or {}
      self.waiting = nil
      for _, resume in ipairs(waiting) do
        resume(failure)
      end
    end
    async.run(function()
      self:open()
      vim.schedule(finish)
    end, function(failure)
      if self.connection then
        self.connection:close()
      end
      finish(failure)
    end)
  end)
  if err then
    error(err)
  end
end

---@async
---@private
function Project:open()
  local connection = Connection.open(self.dir, function(method, params)
    self:receive(method, params)
  end, function()
    self:lose()
  end)
  self.connection = connection
  self.path = connection:request(
    "initialize",
    { rootUri = vim.uri_from_fname(self.dir), clientInfo = { name = "berth.nvim" } }
  ).project
  -- A linked worktree is the same project, which must not tell of everything twice.
  for _, other in pairs(projects) do
    if other ~= self and other.path == self.path then
      projects[self.dir] = other
      return connection:close()
    end
  end
  self:reload(connection)
  for _, run in ipairs(connection:request("run/list").runs) do
    self:note_run(run)
  end
  self.online, self.retries = true, 0
  events.emit("Connect", self, {})
end

---Lists the sandboxes again, which is also when the host looks for drift and for loss.
---@async
---@param connection? berth.Connection
function Project:reload(connection)
  local listed = assert(connection or self.connection):request("sandbox/list").sandboxes
  self.sandboxes = {}
  for _, sandbox in ipairs(listed) do
    self.sandboxes[sandbox.id] = sandbox
  end
  events.emit("Update", self, {})
end

---@private
function Project:lose()
  if self.online then
    self.online = false
    events.emit("Disconnect", self, {})
    self:retry()
  end
end

---@private
function Project:retry()
  if self.retries >= MOST_RETRIES or vim.v.exiting ~= vim.NIL then
    return
  end
  self.retries = self.retries + 1
  vim.defer_fn(function()
    async.run(function()
      self:connect()
    end, function()
      self:retry()
    end)
  end, FIRST_PAUSE_MS * 2 ^ (self.retries - 1))
end

---@param run berth.Run
---@return boolean
function Project.is_active(run)
  return run.status == "queued" or run.status == "running" or run.status == "waiting"
end

---@private
---@param run berth.Run
function Project:note_run(run)
  local before = self.runs[run.id]
  self.runs[run.id] = run
  if before and Project.is_active(before) and not Project.is_active(run) then
    events.emit("RunEnd", self, { run = run })
  end
end

local event_names = {
  ["sandbox/didChange"] = "Sandbox",
  ["run/didChange"] = "Run",
  ["run/event"] = "RunOutput",
  ["watch/didChange"] = "Edit",
  ["watch/didAlert"] = "Alert",
  ["watch/didOverlap"] = "Overlap",
  ["port/didListen"] = "Listen",
  ["net/didRefuse"] = "Refusal",
  ["window/showMessage"] = "Message",
}

---@private
---@param method string
---@param params any
function Project:receive(method, params)
  if method == "sandbox/didChange" then
    self.sandboxes[params.sandbox.id] = params.sandbox.state ~= "removed" and params.sandbox or nil
  elseif method == "run/didChange" then
    self:note_run(params.run)
  elseif method == "$/progress" and self.tasks[params.token] then
    local value = params.value
    self.tasks[params.token].message = value.message
      and value.message .. (value.percentage and (" %d%%"):format(value.percentage) or "")
    events.emit("Update", self, {})
  end
  if event_names[method] then
    events.emit(event_names[method], self, params)
  end
end

---@async
---@param method string
---@param params? table
---@param on_sent? fun(cancel: fun())
---@return any
function Project:request(method, params, on_sent)
  self:connect()
  return assert(self.connection):request(method, params, on_sent)
end

---Makes a request that may take long: it shows its progress, can be cancelled, and asks for trust if it must.
---@async
---@param title string
---@param method string
---@param params table
---@return any
function Project:perform(title, method, params)
  last_token = last_token + 1
  local token, task = last_token, { title = title }
  self.tasks[token] = task
  events.emit("Update", self, {})
  local ok, result = pcall(
    self.request,
    self,
    method,
    vim.tbl_extend("force", params, { workDoneToken = token }),
    function(cancel)
      task.cancel = cancel
    end
  )
  self.tasks[token] = nil
  events.emit("Update", self, {})
  if not ok and result.kind == "untrusted" and result.paths then
    require("berth.actions.trust").ask(self, result.paths[1])
    return self:perform(title, method, params)
  end
  return ok and result or error(result, 0)
end

---@param ref string a name or an id
---@return berth.Sandbox?
function Project:find(ref)
  return self.sandboxes[ref]
    or vim.iter(vim.tbl_values(self.sandboxes)):find(function(sandbox)
      return sandbox.name == ref
    end)
end

---@return berth.Sandbox[] oldest first
function Project:list()
  local all = vim.tbl_values(self.sandboxes)
  table.sort(all, function(a, b)
    return a.createdAt .. a.id < b.createdAt .. b.id
  end)
  return all
end

---@param sandbox? berth.Sandbox
---@return berth.Run[] newest first
function Project:runs_of(sandbox)
  local runs = vim.tbl_filter(function(run)
    return not sandbox or run.sandboxId == sandbox.id
  end, vim.tbl_values(self.runs))
  table.sort(runs, function(a, b)
    return a.startedAt > b.startedAt
  end)
  return runs
end

return Project
