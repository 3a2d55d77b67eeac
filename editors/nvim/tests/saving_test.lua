-- No way of saving, renaming or reading again loses the user's text or the sandbox's.
local user = require("user")

local function open(path)
  vim.cmd.edit({ args = { "berth://fix/" .. path }, bang = true })
  user.eventually(path .. " was read", function()
    return require("berth.files").of(vim.api.nvim_get_current_buf())
  end)
  return vim.api.nvim_get_current_buf()
end

local function type_line(line)
  vim.fn.setline(1, line)
  vim.o.undolevels = vim.o.undolevels -- ends the undo step, as a key would
end

local function all_threads_stopped(pid)
  local threads = ("/proc/%d/task"):format(pid)
  return vim.iter(vim.fs.dir(threads)):all(function(thread)
    return vim.list_contains(vim.fn.readfile(vim.fs.joinpath(threads, thread, "status")), "State:\tT (stopped)")
  end)
end

---The host answers nothing until act has returned.
local function slowly(act)
  local pid = vim.json.decode(user.run("berth", "host", "status", "--json")).pid
  vim.uv.kill(pid, "sigstop")
  -- One thread takes the signal. Until that thread gets a processor, the others go on answering.
  user.eventually("the host stopped", function()
    return all_threads_stopped(pid)
  end)
  local ok, err = pcall(act)
  vim.uv.kill(pid, "sigcont")
  assert(ok, err)
end

user.run("berth", "create", "fix", "--checkout", "clone")

open("README.md")
type_line("mine")
open("README.md")
user.equal(user.text(), "# A project")
vim.cmd.undo()
user.equal(user.text(), "mine")

slowly(function()
  vim.cmd("split | wq")
  user.equal({ vim.fn.winnr("$"), vim.bo.modified }, { 2, true })
  type_line("mine too")
  vim.cmd("write | close")
end)
user.told("written")
user.told("written")
user.equal({ user.inside("fix", "cat README.md"), vim.bo.modified }, { "mine too", false })

-- The old file is no longer the buffer's, and the undo history still is.
vim.cmd("saveas berth://fix/copy")
user.told("copy written")
vim.cmd.undo()
user.equal(user.text(), "mine")
vim.cmd.write()
user.told("copy written")
vim.cmd("saveas on-host")
type_line("at home")
vim.cmd.write()
user.equal({ vim.fn.readfile("on-host"), user.inside("fix", "cat copy") }, { { "at home" }, "mine" })

-- Neovim's zip plugin also answers for this name, and may come last.
vim.cmd("unlet! g:loaded_zipPlugin | runtime plugin/zipPlugin.vim")
user.inside("fix", "echo PK > a.zip")
open("a.zip")
user.shows(0, "PK")

local clean = open("src/main.lua")
user.inside("fix", "mv src/main.lua aside")
user.told("main.lua was deleted")
user.inside("fix", "mv aside src/main.lua")
user.eventually("the mark went", function()
  return not vim.b[clean].berth_conflict
end)

-- A command in a removed sandbox's buffer must not fall on the one that is left.
local modified = open("README.md")
type_line("unsaved")
user.run("berth", "create", "other", "--checkout", "clone")
user.run("berth", "rm", "fix")
user.eventually("the removal was heard", function()
  return require("berth").statusline() == "berth: 1 sandbox"
end)
vim.cmd("Berth stop")
user.told("was removed")
user.equal(user.inspect("other").state, "running")
vim.cmd("edit!")
user.told("was removed")
vim.cmd.undo()
user.equal(user.text(), "unsaved")
vim.cmd("bwipeout! " .. modified)

user.run("berth", "create", "fix", "--checkout", "clone")
user.inside("fix", "echo the new one > src/main.lua")
user.shows(clean, "the new one")
