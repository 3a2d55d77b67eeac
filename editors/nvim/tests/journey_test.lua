-- A user who knows only :Berth creates a sandbox, gives a task, watches, reviews, merges and removes.
local user = require("user")
local LIST = "berth-list://"

user.equal(require("berth").statusline(), "")
user.equal(package.loaded["berth.project"], nil)
user.equal(vim.json.decode(user.run("berth", "host", "status", "--json")).running, false)

local heard = {}
vim.api.nvim_create_autocmd("User", {
  pattern = "Berth*",
  callback = function(event)
    heard[event.match] = event.data
  end,
})

for _, checkout in ipairs({ "worktree", "mountless" }) do
  local top = checkout == "mountless" and "my project/" or ""
  vim.cmd("Berth")
  user.press(LIST, "Press r", "c")
  user.answer("keep the code", checkout)
  if checkout == "mountless" then
    user.answer("Repository", true)
  end
  user.answer("Name", "fix")
  user.press(LIST, "fix  running  " .. checkout, "r")
  user.answer(
    "Task",
    ("echo %s >> README.md; echo halfway; until [ -e ~/go ]; do sleep 0.05; done; git commit -qam Work; echo new > '%s file'"):format(
      checkout,
      checkout
    )
  )
  local output = user.shows("berth-run://", "\nhalfway")
  user.shows(LIST, "M " .. top .. "README.md +1 -0 uncommitted")
  user.shows(LIST, "agent sh running")
  user.equal(require("berth").statusline(), "berth: 1 sandbox, 1 agent at work")
  user.inside("fix", "touch ~/go")
  user.told("sh finished in fix")
  user.shows(output, "succeeded, with 1 commit")
  user.equal(heard.BerthRunEnd.run.status, "succeeded")

  user.press(output, "succeeded", "d")
  user.shows("berth-diff://", "\n+" .. checkout)
  user.press(LIST, "M " .. top .. "README.md", "d")
  local base, now =
    user.shows("berth://fix@base/", "# A project"), user.shows("berth://fix/" .. top .. "README.md", checkout)
  user.equal(user.text(base) .. "\n" .. checkout, user.text(now))
  user.equal({ vim.wo.diff, vim.bo[base].modifiable }, { true, false })
  vim.cmd.tabclose()

  user.press(LIST, checkout .. " file", "Q")
  user.told("compares it with the base")
  user.equal(#vim.fn.getqflist(), 2)
  vim.cmd("clast | cclose")
  user.shows(0, "new")

  vim.cmd.edit("README.md")
  local own = vim.api.nvim_get_current_buf()
  user.press(LIST, "fix  running", "m")
  user.answer("Merge fix (1 commit, 2 files) into main?", "Merge")
  user.answer(checkout .. " file", "Commit them first")
  user.told("fix is merged into main")
  user.shows(own, checkout)
  user.equal(vim.fn.readfile(checkout .. " file"), { "new" })
  user.shows(LIST, "no changes")

  user.press(LIST, "fix  running", "x")
  user.press(LIST, "fix is removed", "<CR>")
  user.told("fix is back")
  user.told("fix is removed")
  user.press(LIST, "fix  running", "x")
  user.told("fix is removed")
  user.shows(LIST, "Press r")
  vim.cmd("%bwipeout!")
end
user.equal(user.run("git", "status", "--short"), "")
