-- Runs one scenario with the plugin loaded. Only the user is scripted: their answers, and what they are shown.
local here = vim.fs.dirname(debug.getinfo(1, "S").source:sub(2))
vim.opt.runtimepath:append(vim.fs.dirname(here))
package.path = here .. "/?.lua;" .. package.path
-- Some builds of Neovim lack the parsers that its filetype plugins start.
vim.cmd("runtime plugin/berth.lua | filetype plugin off")

local user = require("user")
local ok, err = xpcall(dofile, debug.traceback, arg[1])
if ok then
  ok, err = pcall(user.finish)
end
io.write(ok and "\npassed\n" or ("%s\n\nmessages:\n%s\n"):format(vim.inspect(err):gsub("\\n", "\n"), user.history()))
vim.cmd(ok and "qall!" or "cquit")
