-- :Berth, its subcommands and their completion.
local Call = require("berth.call")
local Project = require("berth.project")
local async = require("berth.async")

local M = {}

---@class berth.Subcommand
---@field [1] string its module under berth.actions
---@field [2] string what it does
---@field [3] string? what its first argument is
---@field [4] string? what the others are

---@type table<string, berth.Subcommand>
M.all = {
  list = { "view", "show the sandboxes" },
  open = { "view", "open a file, a run's output, a port or a notice", "sandbox", "changed" },
  help = { "view", "pick from these" },
  close = { "view", "close the window" },
  create = { "lifecycle", "make a sandbox", "option", "option" },
  start = { "lifecycle", "start a sandbox", "sandbox" },
  stop = { "lifecycle", "end its processes", "sandbox" },
  recreate = { "lifecycle", "rebuild it around its files", "sandbox" },
  remove = { "lifecycle", "remove it and keep its files", "sandbox" },
  restore = { "lifecycle", "undo a removal" },
  run = { "runs", "give an agent a task", "sandbox" },
  runfile = { "runs", "give it a prompt file", "sandbox", "file" },
  log = { "runs", "show a run's output", "run" },
  cancel = { "runs", "cancel a run, or what is under way", "run" },
  changes = { "review", "put the changed files in the quickfix list", "sandbox" },
  diff = { "review", "compare with the base", "sandbox", "changed" },
  merge = { "land", "merge its commits", "sandbox" },
  apply = { "land", "put its work, or one file, in your tree", "sandbox", "changed" },
  update = { "land", "bring the target branch into it", "sandbox" },
  shell = { "terminal", "open a terminal in it", "sandbox" },
  agent = { "terminal", "open an agent's own interface", "sandbox" },
  port = { "network", "open a port in the browser", "sandbox", "port" },
  unpublish = { "network", "close a published port", "sandbox", "port" },
  allow = { "network", "let it reach a host", "sandbox" },
  trust = { "trust", "review what the project's config asks for" },
}

---@param name string
---@param input berth.Input
---@param target? berth.Target by default the file in the current buffer
function M.invoke(name, input, target)
  local buf = vim.api.nvim_get_current_buf()
  ---@type berth.Project
  local project
  ---@param err berth.Error
  local function on_error(err)
    if not (err.actions and project) then
      return require("berth.messages").error(err)
    end
    async.run(function()
      require("berth.actions.land").offer_remedies(project, err)
    end, on_error)
  end
  async.run(function()
    if not M.all[name] then
      async.fail(("there is no subcommand %q; :Berth help lists them"):format(name))
    elseif name == "close" then
      return require("berth.actions.view").close() -- it needs no connection
    end
    project = Project.current(buf)
    local call = Call.new(project, input, target or require("berth.actions.view").target_of(project, buf))
    require("berth.actions." .. M.all[name][1])[name](call)
  end, on_error)
end

---@param command { fargs: string[], args: string, range: integer, line1: integer, line2: integer }
function M.run(command)
  local input = { args = vim.list_slice(command.fargs, 2), raw = command.args:match("^%s*%S+%s+(.*)$") }
  if command.range > 0 then
    input.selection = table.concat(vim.api.nvim_buf_get_lines(0, command.line1 - 1, command.line2, true), "\n")
  end
  M.invoke(command.fargs[1] or "list", input)
end

-- The first completion has to connect, which takes less than this unless something is wrong.
local COMPLETION_MS = 1000

---@type table<string, async fun(project: berth.Project, first: string): any[]>
local offers = {
  sandbox = function(project)
    return vim.tbl_map(function(sandbox)
      return sandbox.name
    end, project:list())
  end,
  run = function(project)
    return vim.tbl_map(function(run)
      return run.id
    end, project:runs_of())
  end,
  changed = function(project, first)
    return vim.tbl_map(function(change)
      return change.path
    end, project:request("changes/list", { sandbox = first, passive = true }).changes)
  end,
  port = function(project, first)
    return project:request("port/list", { sandbox = first }).listening
  end,
  option = function()
    return require("berth.actions.lifecycle").options
  end,
}

---@param word string
---@param line string up to the cursor
---@return string[]
function M.complete(word, line)
  local before = vim.split(line:sub(1, #line - #word):match("Berth!?%s+(.*)$") or "", "%s+", { trimempty = true })
  local subcommand = M.all[before[1]]
  local kind = subcommand and subcommand[math.min(#before + 2, 4)]
  local words = #before == 0 and vim.fn.sort(vim.tbl_keys(M.all)) or nil
  if kind == "file" then
    return vim.fn.getcompletion(word, "file")
  elseif kind then
    async.run(function()
      words = offers[kind](Project.current(), before[2])
    end, function()
      words = {}
    end)
    vim.wait(COMPLETION_MS, function()
      return words ~= nil
    end, 5)
  end
  return vim
    .iter(words or {})
    :map(function(offer)
      return vim.fn.escape(tostring(offer), " \\")
    end)
    :filter(function(offer)
      return vim.startswith(offer, word) and not offer:find("%c")
    end)
    :totable()
end

return M
