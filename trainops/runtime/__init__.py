"""What the ops stand on: process groups, the extension's build, and torch's private APIs."""
