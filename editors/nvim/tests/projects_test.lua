-- Two tabs have a project each, and each project a sandbox of the same name.
local user = require("user")

local second = vim.env.HOME .. "/second"
user.run("git", "clone", "-q", ".", second)
for i, dir in ipairs({ vim.fn.getcwd(), second }) do
  vim.cmd.tabnew()
  vim.cmd.tcd({ args = { vim.fn.fnameescape(dir) } })
  user.run("berth", "create", "fix", "--checkout", "clone")
  user.inside("fix", "echo project " .. i .. " > README.md")
  vim.cmd("Berth open fix README.md")
  user.eventually("the file opened", function()
    return user.text() == "project " .. i
  end)
end
vim.fn.setline(1, "saved")
vim.cmd.write()
user.told("written")
user.equal(user.inside("fix", "cat README.md"), "saved")
user.run("berth", "rm", "--force", "fix")

vim.cmd("tabonly | tabnew | tcd ~/my\\ project")
user.equal(user.inside("fix", "cat README.md"), "project 1")

-- A linked worktree is the same project, even if it first connects while the host is away.
user.run("git", "worktree", "add", "-q", "../linked")
vim.cmd.tcd("../linked")
vim.uv.kill(vim.json.decode(user.run("berth", "host", "status", "--json")).pid, "sigkill")
user.told("connecting again")
vim.cmd("Berth")
user.shows("berth-list://", "fix  running")
user.inside("fix", "echo later > README.md")
user.shows("berth://fix/README.md", "later")
