/** Runs work soon after each request for it, one at a time. Constant requests neither postpone it nor take over half of the time. */
export class Throttle {
  private wanted = false;
  private busy = false;

  /** The work must not reject. */
  constructor(
    private readonly delayMs: number,
    private readonly work: () => Promise<void> | void,
  ) {}

  request(): void {
    this.wanted = true;
    if (!this.busy) this.schedule(this.delayMs);
  }

  private schedule(delayMs: number): void {
    this.busy = true;
    setTimeout(() => void this.run(), delayMs);
  }

  private async run(): Promise<void> {
    const began = Date.now();
    await this.turn();
    this.busy = false;
    if (this.wanted) this.schedule(Math.max(this.delayMs, Math.min(Date.now() - began, maxRestMs)));
  }

  private async turn(): Promise<void> {
    this.wanted = false;
    await this.work();
  }
}

/** Work that only waited, as behind a merge, is no reason for a long rest. */
const maxRestMs = 3000;
