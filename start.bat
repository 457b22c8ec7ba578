@echo off
rem Double-click this to start Shoehorn on Windows. Arguments go to app.py.
setlocal
title Shoehorn
set "HERE=%~dp0"
if not exist "%HERE%ui\cli\pythons.py" goto not_extracted

set PYTHON=
for %%V in (3.13 3.12 3.11 3.14) do call :try py -%%V
call :try python
call :try python3
rem The installer leaves Python here, off PATH, unless a box is ticked.
for %%V in (313 312 311 314) do call :try_file "%LOCALAPPDATA%\Programs\Python\Python%%V\python.exe"
for %%V in (313 312 311 314) do call :try_file "%ProgramFiles%\Python%%V\python.exe"
call :try_file "%HERE%.venv\Scripts\python.exe"
if not defined PYTHON goto no_python

call %PYTHON% "%HERE%app.py" %*
set STATUS=%errorlevel%
if "%STATUS%"=="0" exit /b 0
echo.
echo Shoehorn stopped with an error; its message is above. For help, see docs\guide\problems.md.
pause
exit /b %STATUS%

:try_file
if exist %1 call :try %1
goto :eof

:try
if defined PYTHON goto :eof
call %* "%HERE%ui\cli\pythons.py" >nul 2>nul
if "%errorlevel%"=="0" set PYTHON=%*
goto :eof

:no_python
echo Shoehorn needs a 64-bit Python from 3.11 to 3.14, and this PC has none that works.
echo.
echo Install Python 3.13 from https://www.python.org/downloads/windows/
echo or type this into a terminal:  winget install Python.Python.3.13
echo.
echo Other versions of Python can stay. Then start this file again.
pause
exit /b 1

:not_extracted
echo This file needs the rest of Shoehorn beside it.
echo Right-click the ZIP file, choose "Extract All", and start the start.bat in the new folder.
pause
exit /b 1
