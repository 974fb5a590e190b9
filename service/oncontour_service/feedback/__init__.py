"""The loop back: approved structure sets, scored against our results and charted."""
