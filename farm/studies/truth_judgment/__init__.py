"""Does a truth probe's verdict on a hypothesis move sensibly when a premise comes before it?"""
