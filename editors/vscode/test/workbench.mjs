// The editor's window, as a user sees and works it.
import { join } from "node:path";
import { eventually, patience } from "./world.mjs";

/** An attempt that is repeated gives up early, but not so early that a slow click which has landed counts as failed. */
const brief = { timeout: patience / 4 };

/** The editor draws spaces as no-break ones, and the extension puts zero-width ones in what could be markup. */
const plain = (text) => text.replaceAll("\u00a0", " ").replaceAll("\u200b", "");
const matches = (text, wanted) => (typeof wanted === "string" ? plain(text).includes(wanted) : wanted.test(plain(text)));

export class Workbench {
  constructor(page) {
    this.page = page;
    page.setDefaultTimeout(patience);
    page.setDefaultNavigationTimeout(3 * patience);
    this.sidebar = page.locator(".part.sidebar");
    this.editors = page.locator(".part.editor");
    this.status = page.locator(".part.statusbar");
    this.picker = page.locator(".quick-input-widget");
    this.dialog = page.locator(".monaco-dialog-box");
    this.centre = page.locator(".notifications-center.visible");
  }

  async open(url) {
    await this.page.goto(url);
    await this.showView();
  }

  /** On a busy machine, code-server often opens a workspace file without its folders, and never adds them. */
  async openWorkspace(url, folder) {
    for (let tries = 1; ; tries++) {
      await this.page.goto(url);
      await this.sidebar.getByRole("heading", { name: /explorer/i }).first().waitFor({ timeout: 3 * patience });
      try {
        await this.row(new RegExp(`^${folder}$`)).waitFor(brief);
        break;
      } catch (error) {
        if (tries === 10) throw error;
      }
    }
    await this.showView();
  }

  async showView() {
    await this.page.locator('.part.activitybar a[aria-label^="berth"]').waitFor({ timeout: 3 * patience });
    await eventually("the view shows", async () => {
      if (await this.sidebar.getByRole("heading", { name: /berth/i }).first().isVisible()) return true;
      await this.page.locator('.part.activitybar .action-item:not(.checked):has(a[aria-label^="berth"])').click(brief);
      return false;
    });
  }

  async trustWorkspace() {
    await this.sidebar.getByRole("button", { name: "Manage Workspace Trust" }).click();
    await this.page.locator(".workspace-trust-editor").getByRole("button", { name: /^Trust\b/ }).first().click();
    await this.status.getByText("berth").waitFor();
    await this.page.locator(".monaco-modal-editor-block").getByRole("button", { name: /^Close/ }).first().click();
  }

  async screenshot(name) {
    if (process.env.TEST_SCREENSHOTS) await this.page.screenshot({ path: join(process.env.TEST_SCREENSHOTS, `${name}.png`) });
  }

  /** Waits until the text of some element matches. */
  async sees(locator, wanted) {
    let texts = [];
    await eventually(`the window shows ${wanted}`, async () => (texts = await locator.allInnerTexts()).some((text) => matches(text, wanted))).catch((error) => {
      throw new Error(`${error.message}; it shows ${JSON.stringify(texts)}`);
    });
    return plain(texts.join("\n"));
  }

  async command(title) {
    await eventually(`the palette has ${title}`, async () => {
      await this.page.keyboard.press("F1");
      await this.picker.locator("input").first().fill(`>${title}`, brief);
      await this.picker.locator(".monaco-list-row .label-name").getByText(title, { exact: true }).first().click(brief);
      return true;
    });
  }

  async pick(title, label) {
    await this.sees(this.picker.locator(".quick-input-title:visible"), title);
    await this.picker.locator(".monaco-list-row .label-name").filter({ hasText: new RegExp(`^\\s*${label}`) }).first().click();
  }

  async answer(title, text) {
    await this.sees(this.picker.locator(".quick-input-title:visible"), title);
    const input = this.picker.locator(".quick-input-box input");
    if (text !== undefined) await input.fill(text);
    await input.press("Enter");
  }

  /** Returns all that the dialog said. */
  async confirm(wanted, button) {
    const text = await this.sees(this.dialog, wanted);
    await this.screenshot(`dialog-${button}`);
    await this.dialog.getByRole("button", { name: button, exact: true }).click();
    return text;
  }

  rows(text) {
    return this.sidebar.locator(".monaco-list-row").filter({ hasText: text });
  }

  /** A row's text is its label and its description, with nothing between. */
  row(text) {
    return this.rows(text).first();
  }

  noRow(text) {
    return this.row(text).waitFor({ state: "detached" });
  }

  /** The editor folds a row again if it is unfolded in the midst of a redraw. */
  async openFile(name) {
    await eventually("the files are unfolded", async () => {
      if ((await this.row(/^Files/).getAttribute("aria-expanded")) !== "true") await this.row(/^Files/).click(brief);
      return this.row(new RegExp(`^${name}$`)).isVisible();
    });
    await this.row(new RegExp(`^${name}$`)).click();
  }

  /** The view redraws itself while it is live, which takes the hover from a row. */
  async clickRowButton(text, action) {
    await eventually(`${text} offers ${action}`, async () => {
      await this.row(text).hover(brief);
      const button = this.row(text).getByRole("button", { name: action });
      if (!(await button.isVisible())) return false;
      await button.click(brief);
      return true;
    });
  }

  /** A click in the midst of a redraw reaches the extension without its row. It then asks what was meant, and this clicks again. */
  async rowAction(text, action, happened) {
    for (let clicks = 0; clicks < 3; clicks++) {
      await this.clickRowButton(text, action);
      await eventually(`${action} has an effect`, async () => (await this.asks()) || happened());
      if (await happened()) return;
      await this.page.keyboard.press("Escape");
    }
    throw new Error(`${action} of ${text} only asks what is meant`);
  }

  async asks() {
    return (await this.picker.isVisible()) || this.dialog.isVisible();
  }

  /** Looks in the notification centre, since a toast goes away by itself. */
  async withNotice(wanted, act) {
    let looks = 0;
    return eventually(`a notification says ${wanted}`, async () => {
      if (!(await this.centre.isVisible())) await this.status.locator("#status\\.notifications").click(brief);
      const messages = await this.centre.locator(".notification-list-item-message").allTextContents();
      const message = messages.find((text) => matches(text, wanted));
      if (!message) {
        // Only the rows in sight are in the page.
        if (messages.length > 2) await this.centre.locator(".monaco-list").press(++looks % 2 ? "End" : "Home", brief);
        throw new Error(`there are only: ${JSON.stringify(messages)}`);
      }
      await act(this.centre.locator(".monaco-list-row").filter({ hasText: message }).first());
      return plain(message);
    });
  }

  /** Returns its text. With a button, that is clicked. */
  async notice(wanted, button) {
    const text = await this.withNotice(wanted, async (notice) => {
      if (!button) return;
      await this.screenshot(`notice-${button}`);
      await notice.getByRole("button", { name: button, exact: true }).click(brief);
    });
    await this.hideCentre();
    return text;
  }

  async hideCentre() {
    await eventually("the notification centre is hidden", async () => {
      if (!(await this.centre.isVisible())) return true;
      // It hides by itself with its last notification, so the button may be gone by now.
      await this.centre.getByRole("button", { name: /^Hide Notifications/ }).evaluateAll((buttons) => buttons[0]?.click());
      return false;
    });
  }

  output(wanted) {
    return this.sees(this.page.locator(".part.panel .view-lines"), wanted);
  }

  /** A window that has just loaded is still restoring its view and its panel, which can undo a click. */
  async openOutput(row, wanted) {
    await eventually(`${row} shows the output ${wanted}`, async () => {
      await this.row(row).click(brief);
      await this.page.locator(".part.panel .view-lines", { hasText: wanted }).waitFor(brief);
      return true;
    });
  }

  editor(wanted) {
    return this.sees(this.editors.locator(".view-lines"), wanted);
  }

  terminal(wanted) {
    return this.sees(this.page.locator(".terminal-wrapper.active .xterm-rows"), wanted);
  }

  async typeInTerminal(line) {
    await this.page.locator(".terminal-wrapper.active .xterm-helper-textarea").focus();
    await this.page.keyboard.insertText(line);
    await this.page.keyboard.press("Enter");
  }

  async typeInEditor(text) {
    await this.editors.locator(".view-lines").last().click();
    await this.page.keyboard.press("Control+Home");
    await this.page.keyboard.type(text);
    await this.editors.locator(".tab.active.dirty").waitFor();
  }

  /** Leaves nothing of one scenario for the next. */
  async tidy() {
    if (await this.dialog.isVisible()) await this.page.keyboard.press("Escape");
    await this.command("Notifications: Clear All Notifications");
    if ((await this.editors.locator(".tab").count()) > 0) await this.command("View: Close All Editors");
    await this.showView();
    await this.sidebar.getByRole("button", { name: "Create a Sandbox", exact: true }).waitFor();
  }
}
