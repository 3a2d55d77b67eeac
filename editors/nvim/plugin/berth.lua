-- This file only names the ways in. Nothing else is loaded or started until one is used.
if vim.g.loaded_berth then
  return
end
vim.g.loaded_berth = true

if vim.fn.has("nvim-0.10") == 0 then
  vim.notify("berth needs Neovim 0.10 or later", vim.log.levels.ERROR)
  return
end

vim.api.nvim_create_user_command("Berth", function(command)
  require("berth.commands").run(command)
end, {
  desc = "Work with berth's sandboxes",
  nargs = "*",
  range = true,
  complete = function(word, line, position)
    return require("berth.commands").complete(word, line:sub(1, position))
  end,
})

local group = vim.api.nvim_create_augroup("berth", {})
vim.api.nvim_create_autocmd("BufReadCmd", {
  group = group,
  pattern = "berth://*",
  nested = true,
  callback = function(event)
    require("berth.files").read(event.buf)
  end,
})
vim.api.nvim_create_autocmd("BufWriteCmd", {
  group = group,
  pattern = "berth://*",
  nested = true,
  callback = function(event)
    require("berth.files").write(event.buf, event.match, vim.v.cmdbang == 1)
  end,
})
vim.api.nvim_create_autocmd("SessionLoadPost", {
  group = group,
  pattern = "berth://*",
  callback = vim.schedule_wrap(function()
    require("berth.files").read_restored()
  end),
})
