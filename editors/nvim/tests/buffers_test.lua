-- The agent edits files of which the user has one clean and one modified buffer, and neither has the focus.
local user = require("user")

local function open(name)
  vim.cmd.edit({ args = { vim.fn.fnameescape(name) } })
  return vim.api.nvim_get_current_buf()
end

vim.o.autoread = false
require("berth").setup({ connect = true })
for _, checkout in ipairs({ "worktree", "clone", "shared" }) do
  user.run("berth", "create", checkout, "--checkout", checkout)
  local top = (user.inspect(checkout).hostPath or "berth://" .. checkout) .. "/"
  local clean, modified, new = open(top .. "README.md"), open(top .. "src/main.lua"), open(top .. "new")
  user.shows(modified, "return a")
  vim.api.nvim_buf_set_lines(modified, 0, 0, true, { "-- mine" })
  vim.cmd.enew()

  user.inside(checkout, "echo theirs >> README.md; echo theirs >> src/main.lua; echo made > new")
  user.shows(clean, "theirs")
  user.shows(new, "made")
  user.told("main.lua was changed by " .. checkout)
  user.equal(user.text(modified), "-- mine\nlocal a = 1\nreturn a")
  user.equal(
    { vim.b[modified].berth_conflict, vim.bo[modified].modified, vim.bo[clean].modified },
    { "changed", true, false }
  )

  user.inside(checkout, "rm README.md")
  user.told("README.md was deleted")
  user.shows(clean, "theirs")

  if checkout == "worktree" then
    user.inside(checkout, "mkfifo pipe; mv pipe new")
    user.told("new was deleted")
  end

  vim.api.nvim_set_current_buf(modified)
  if checkout == "clone" then
    vim.cmd.write()
    assert(not user.history():find("overwrites"), "the error was shown inside the autocommand")
    user.told(":w! overwrites it")
    assert(user.inside(checkout, "cat src/main.lua"):find("theirs"))
  end
  vim.cmd("edit!")
  user.shows(modified, "theirs")
  user.equal(vim.b[modified].berth_conflict, nil)
  vim.cmd("%bwipeout!")
end
