"""data=text: files of text, dialogues or tagged words, as token ids."""
