local user = require("user")

vim.cmd("checkhealth berth")
user.shows(0, "native: user namespaces")
user.shows(0, "no Docker engine answers")

local source = vim.api.nvim_get_runtime_file("doc/berth.txt", false)[1]
local help = table.concat(vim.fn.readfile(source), "\n")
for name in pairs(require("berth.commands").all) do
  assert(help:find(":Berth " .. name, 1, true), name .. " is not in the help")
end
local tags = vim.fn.tempname()
vim.fn.mkdir(tags)
vim.fn.writefile(vim.split(help, "\n"), tags .. "/berth.txt")
vim.cmd.helptags(tags)
user.equal(vim.fn.readfile(vim.fs.dirname(source) .. "/tags"), vim.fn.readfile(tags .. "/tags"))

user.equal({ pcall(require("berth").setup, { binnary = "x" }) }, { false, "berth: there is no option binnary" })
vim.cmd("Berth nonsense")
user.told('there is no subcommand "nonsense"')

-- A program that lies in the project is not the one to run.
vim.fn.writefile({ "#!/bin/sh", "touch ran" }, "planted")
vim.fn.setfperm("planted", "rwx------")
vim.env.PATH = ".:" .. vim.env.PATH
require("berth").setup({ binary = "planted" })
vim.cmd("Berth")
user.told('there is no program "planted"')
vim.cmd("checkhealth berth")
user.shows(0, "put berth on your PATH")
user.equal(vim.fn.filereadable("ran"), 0)

require("berth").setup({ keys = { c = false, n = "create" } })
vim.cmd("Berth")
user.shows("berth-list://", "n create")
