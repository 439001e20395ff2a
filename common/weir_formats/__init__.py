"""How models mark up reasoning and tool calls, and the tracker that reads that markup."""
