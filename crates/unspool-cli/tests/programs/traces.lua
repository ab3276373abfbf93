-- Loops that spill registers and call C, with side traces, and a recursion.
local ffi = require("ffi")
ffi.cdef("double cbrt(double);")

local function fib(n) return n < 2 and n or fib(n - 1) + fib(n - 2) end

local function spill(rounds)
    local a, b, c, d, e, f = 1, 2, 3, 4, 5, 6
    for x = 1, rounds do
        a, b, c, d, e, f = b + x, c / 2, d + a, e / 3, f + 1, ffi.C.cbrt(a)
        if x % 7 == 0 then f = f + #tostring(x) end
    end
    return a + b + c + d + e + f
end

while os.clock() < 1 do
    fib(27)
    spill(100000)
end
